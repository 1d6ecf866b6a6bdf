"""The tables. A change here needs a migration, and a new `REVISION`."""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

REVISION = "0005"
APPLICATION_ID = 0x4D6F4554  # "MoET", in the file's header

metadata = MetaData()


def _table(name: str, *parts: Any, **options: Any) -> Table:
    return Table(name, metadata, Column("id", Integer, primary_key=True), *parts, **options)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _defaulted(name: str, kind: Any, default: str) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=default)


def _reference(name: str, *, nullable: bool = False) -> Column[int]:
    return Column(f"{name}_id", Integer, ForeignKey(f"{name}s.id"), nullable=nullable)


targets = _table(
    "targets",
    _required("backend", Text),
    _required("arch", Text),
    _required("cu_num", Integer),
    _required("name", Text),
    _required("software", Text),
    UniqueConstraint("backend", "arch", "cu_num", "name", "software"),
)

# `fields` is JSON with sorted keys. `layer` spells the kind and the sizes other than the
# token count, so that one index finds a layer of any kind.
shapes = _table(
    "shapes",
    _required("kind", Text),
    _required("layer", Text),
    _required("fields", Text),
    UniqueConstraint("layer", "kind", "fields"),
)

candidates = _table(
    "candidates",
    _required("fields", Text),
    UniqueConstraint("fields"),
)

shipped_tables = _table(
    "shipped_tables",
    _required("digest", Text),
    _required("content", Text),
    UniqueConstraint("digest"),
)

layer_notes = _table(
    "layer_notes",
    _reference("target"),
    _reference("shape"),
    _required("content", Text),
    UniqueConstraint("target_id", "shape_id"),
)

# `bundle` names the bundle that it came in, and `request_key` is the idempotency key of the
# request that launched it. Only sweeps from before releases have `finished_at`, for `old_labels`.
sweeps = _table(
    "sweeps",
    _required("status", Text),
    Column("label", Text),
    _required("message", Text),
    _required("cancel_requested", Boolean),
    _required("created_at", Float),
    Column("ended_at", Float),
    _required("seconds", JSON),
    _reference("shipped_table", nullable=True),
    _required("options", JSON),
    _defaulted("warnings", JSON, "[]"),
    Column("finished_at", Float),
    _defaulted("withdrawn", Boolean, "0"),
    Column("bundle", Text),
    Column("request_key", Text),
    Index("sweeps_by_status", "status"),
    Index("sweeps_by_request_key", "request_key", unique=True),
)

# The counts are written with each trial, so that progress never scans the trials.
sweep_shapes = _table(
    "sweep_shapes",
    _reference("sweep"),
    _reference("shape"),
    _reference("target"),
    _required("state", Text),
    _required("reason", Text),
    _required("trials", Integer),
    _required("failed_trials", Integer),
    _defaulted("reused_trials", Integer, "0"),
    UniqueConstraint("sweep_id", "shape_id"),
)

# A row belongs to one sweep, and only ever gains `retimings`, unless that sweep tries it again
# on another target. A timing is a list: the whole layer's microseconds, then each stage's.
# A `reused` row re-times an earlier sweep's trial.
trials = _table(
    "trials",
    _reference("sweep"),
    _reference("shape"),
    _reference("target"),
    _reference("candidate"),
    _required("status", Text),
    Column("error", Float),
    _required("reason", Text),
    _required("timings", JSON),
    _required("retimings", JSON),
    _defaulted("transient", Boolean, "0"),
    _defaulted("reused", Boolean, "0"),
    UniqueConstraint("shape_id", "candidate_id", "sweep_id"),
    Index("trials_by_sweep", "sweep_id"),
)

# What a trial's own sweep later found instead. The newest row is the trial's outcome.
rechecks = _table(
    "rechecks",
    _reference("trial"),
    _required("status", Text),
    Column("error", Float),
    _required("reason", Text),
    _required("timings", JSON),
    _required("transient", Boolean),
    Index("rechecks_by_trial", "trial_id"),
)

# Each failed check, and each pass that may lift one, in the order in which they count. `run` is
# the start time of the sweep or the `verify` that made it. A check that has no sweep here is
# `withdrawn` by itself.
verdicts = _table(
    "verdicts",
    _reference("sweep", nullable=True),
    _required("run", Float),
    _reference("target"),
    _reference("shape"),
    _reference("candidate"),
    Column("failure", Text),
    _defaulted("withdrawn", Boolean, "0"),
    Index("verdicts_by_shape", "shape_id"),
)

# Ids order imports and decisions by age, so AUTOINCREMENT keeps them from being reused.
# An import is stored in several transactions, and no reader sees it until it is `complete`.
imports = _table(
    "imports",
    _required("name", Text),
    _required("digest", Text),
    _required("created_at", Float),
    _defaulted("complete", Boolean, "1"),
    _defaulted("withdrawn", Boolean, "0"),
    UniqueConstraint("digest"),
    sqlite_autoincrement=True,
)

# `cells` is a list of name and value pairs, in the order of the table's header.
# `baseline` is an object with `kind`, `candidate` and `us`.
# `decided_at` orders measured decisions, since those of a bundle may arrive late.
# `layer_notes` is a copy, since a later sweep's notes must not change this one's export.
# A row that is `kept_for` a sweep comes from its baseline, for a shape that has no winner.
# `failure` says why the row is barred; `bars.mark` keeps it in step with `verdicts`.
decisions = _table(
    "decisions",
    _reference("shape"),
    _reference("target"),
    _reference("candidate"),
    _reference("sweep", nullable=True),
    _reference("import", nullable=True),
    Column("us", Float),
    Column("default_us", Float),
    _required("is_default", Boolean),
    _required("stage_us", JSON),
    Column("error", Float),
    _required("patched", Boolean),
    _required("serves", Boolean),
    Column("line", Integer),
    _required("cells", JSON),
    Column("baseline", JSON(none_as_null=True)),
    Column("noise", Float),
    Column("peer", Text),
    Column("peer_us", Float),
    _defaulted("decided_at", Float, "0"),
    Column("layer_notes", Text),
    Column("kept_for", Integer, ForeignKey("sweeps.id")),
    Column("failure", Text),
    _defaulted("withdrawn", Boolean, "0"),
    Index("decisions_by_keeper", "kept_for"),
    Index("decisions_by_shape", "shape_id"),
    Index("decisions_by_time", "decided_at"),
    UniqueConstraint("sweep_id", "shape_id", "patched"),
    Index("decisions_by_import", "import_id"),
    sqlite_autoincrement=True,
)

# Each withdrawal and restoration, and the promotions from before releases, which have a `label`.
# Rows are only ever added.
events = _table(
    "events",
    _required("action", Text),
    _reference("sweep", nullable=True),
    _reference("import", nullable=True),
    Column("label", Text),
    _required("created_at", Float),
    *(_defaulted(name, Text, "") for name in ("cause", "user", "note")),
)

# Each state that a label has had. Rows are only ever added. `rollback_id` is the release from
# before the latest promotion that is not yet undone, or null if the label had none.
releases = _table(
    "releases",
    _required("label", Text),
    _required("number", Integer),
    Column("rollback_id", Integer, ForeignKey("releases.id")),
    *(_required(name, Text) for name in ("action", "cause", "user", "note")),
    *(_reference(name, nullable=True) for name in ("sweep", "import", "event")),
    _required("created_at", Float),
    *(_required(name, Integer) for name in ("rows", "added", "changed", "dropped")),
    UniqueConstraint("label", "number"),
)

# A release's line-up, in the order of the ids. Its table is the rows that serve.
release_rows = _table(
    "release_rows",
    _reference("release"),
    _reference("decision"),
    _required("serves", Boolean),
    UniqueConstraint("decision_id", "release_id"),
    Index("release_rows_by_release", "release_id"),
)

# A label is `reviewed` once someone has promoted to it by hand.
labels = _table(
    "labels",
    _required("name", Text),
    _reference("release"),
    _required("reviewed", Boolean),
    UniqueConstraint("name"),
    UniqueConstraint("release_id"),
)

# A sweep's latest bench is the one with the highest id.
benches = _table(
    "benches",
    _reference("sweep"),
    _required("created_at", Float),
    _required("verdict", Text),
    _required("content", JSON),
    Index("benches_by_sweep", "sweep_id"),
)
