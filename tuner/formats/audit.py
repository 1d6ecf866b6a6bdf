"""The released import path of `moetune.tuner.results.audit`."""

from moetune.tuner.results.audit import Finding, audit

__all__ = ["Finding", "audit"]
