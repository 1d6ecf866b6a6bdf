"""Sweeps: planning one, running it on a pool, and carrying on after an interruption."""

from moetune.tuner.sweep.lifecycle import cancel, resume, run
from moetune.tuner.sweep.planning import Plan, plan
from moetune.tuner.sweep.queue import SweepQueue

__all__ = ["Plan", "SweepQueue", "cancel", "plan", "resume", "run"]
