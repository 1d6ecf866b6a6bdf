"""AITER's `tuned_fmoe.csv` as a format: exported, imported and audited."""

from collections.abc import Iterable, Sequence

from moetune.kernels.backends.aiter import audit, export, table
from moetune.kernels.backends.formats import Export, ExportRequest, Format, Importable, TableFile
from moetune.kernels.table.faults import Fault


class AiterFormat(Format):
    name = "tuned_fmoe"
    file_name = export.FILE_NAME
    install = (
        "AITER reads this table in place of its shipped ones. "
        "Install it with: export AITER_CONFIG_FMOE={path}"
    )
    takes_merge = True
    imports = True

    def write(self, request: ExportRequest) -> Export:
        return export.write(request)

    def recognises(self, file: TableFile) -> bool:
        """Always: this format is asked last, and reading the file then says what is wrong."""
        return True

    def importable(self, file: TableFile) -> Importable:
        return table.importable(file)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit.faults(file)

    def audit_together(self, files: Sequence[TableFile]) -> Iterable[tuple[str, Fault]]:
        return audit.shared_keys(files)
