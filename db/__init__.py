"""The store of sweeps, trials and winners: the only place with SQL."""

from moetune.db.claims import Claim
from moetune.db.database import Database
from moetune.db.records import (
    Action,
    EventView,
    Origin,
    Selection,
    ShapeProgress,
    ShapeState,
    StorageError,
    StoredImport,
    Sweep,
    SweepBusy,
    SweepStatus,
    Target,
    Trial,
    UnknownSweep,
    Winner,
    WritesStopped,
)

__all__ = [
    "Action",
    "Claim",
    "Database",
    "EventView",
    "Origin",
    "Selection",
    "ShapeProgress",
    "ShapeState",
    "StorageError",
    "StoredImport",
    "Sweep",
    "SweepBusy",
    "SweepStatus",
    "Target",
    "Trial",
    "UnknownSweep",
    "Winner",
    "WritesStopped",
]
