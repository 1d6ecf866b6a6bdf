"""AITER's two tables as formats: exported, imported and audited."""

from collections.abc import Iterable, Sequence

from moetune.kernels.backends.aiter import audit, export, limits, table
from moetune.kernels.backends.formats import Export, ExportRequest, Format, Importable, TableFile
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault


class AiterFormat(Format):
    """`tuned_fmoe.csv`. It reads both tables, and its export has the other where needed."""

    name = "tuned_fmoe"
    file_name = export.FILE_NAME
    install = (
        "AITER reads this table in place of its shipped ones. "
        "Install it with: export AITER_CONFIG_FMOE={path}"
    )
    second_file_name = limits.FILE_NAME
    takes_merge = True
    imports = True

    def write(self, request: ExportRequest) -> Export:
        return export.write(request)

    def recognises(self, file: TableFile) -> bool:
        """Always: this format is asked last, and reading the file then says what is wrong."""
        return True

    def importable(self, file: TableFile) -> Importable:
        return table.importable(file)

    def why_unlaunchable(self, row: TableRow) -> str | None:
        return limits.NEEDS_UNSPLIT_CK if limits.is_refused(row.shape, row.candidate) else None

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit.faults(file)

    def audit_together(self, files: Sequence[TableFile]) -> Iterable[tuple[str, Fault]]:
        return audit.shared_keys(files)


class LimitFormat(Format):
    """The table for clamped SiLU by itself, for a download or for stdout."""

    name = limits.FILE_NAME.removesuffix(".csv")
    file_name = limits.FILE_NAME
    install = (
        "AITER reads this table for clamped FP8 layers. "
        f"Install it with: export {limits.VARIABLE}={{path}}"
    )
    takes_merge = True

    def write(self, request: ExportRequest) -> Export:
        return export.write_limit_table(request)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit.faults(file)
