"""Every export format by name: the backends' own, and those that span the database."""

from dataclasses import dataclass

from moetune.kernels import backends


@dataclass(frozen=True)
class DatabaseFormat:
    """A format that is no engine's table, and reads the database itself.

    `writer` is a "module:function" that takes the database and the filters, and returns an Export.
    `install` says who reads the file, so that a list can say it without writing one.
    """

    name: str
    file_name: str
    writer: str
    install: str


TRIALS = DatabaseFormat(
    "trials",
    "trials.csv",
    "moetune.tuner.formats.trials_csv:write_trials",
    "No engine reads {path}: it is for pandas or a spreadsheet, and needs no install.",
)
BUNDLE = DatabaseFormat(
    "bundle",
    "bundle.jsonl",
    "moetune.tuner.formats.bundle:write_bundle",
    "Another moetune reads it. Store it there with: moetune import {path}",
)
OPTUNA = DatabaseFormat(
    "optuna",
    "optuna.db",
    "moetune.tuner.formats.optuna_db:write_studies",
    "No engine reads {path}. Browse it with: optuna-dashboard sqlite:///{path}",
)
DATABASE_FORMATS = {each.name: each for each in (TRIALS, BUNDLE, OPTUNA)}


def file_names(*, plugins: bool = True) -> dict[str, str]:
    """Each format's name, with what its download is called. Engines' tables come first."""
    dialects = backends.dialects() if plugins else map(backends.dialect, backends.BACKENDS)
    tables = [each for dialect in dialects for each in dialect.formats()]
    tables.sort(key=lambda each: each.writes_folder)
    return {each.name: each.file_name for each in tables} | {
        each.name: each.file_name for each in DATABASE_FORMATS.values()
    }
