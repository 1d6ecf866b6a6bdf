"""Makes AITER honour a row's non-temporal flag and its sorter's dispatch policy."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from moetune.kernels import buckets
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.patches.metadata import Call, amending, set_keyword
from moetune.kernels.backends.aiter.rows import DISPATCH_POLICY, NON_TEMPORAL, dispatch_policy
from moetune.kernels.table import TableRow

_NUMBERS = ("model_dim", "inter_dim", "expert", "topk", "use_g1u1", "doweight_stage1")
_TYPES = ("dtype", "q_dtype_a", "q_dtype_w", "q_type")


@contextmanager
def honouring_rows(aiter: Aiter, rows: Sequence[TableRow]) -> Iterator[None]:
    index = _RowIndex(rows)
    # `fused_moe` asks the dispatcher and then sorts, so the policy waits here in between.
    pending = threading.local()

    def amend(call: Call, metadata: Any) -> None:
        row = metadata.stage1 and index.row_behind(call, metadata)  # None for a whole layer.
        if row and row.candidate.use_non_temporal_load:
            set_keyword(metadata, NON_TEMPORAL, True)
        metadata.dispatch_policy = dispatch_policy(row) if row else 0

    def note_policy(metadata: Any) -> None:
        pending.policy = metadata.dispatch_policy

    def using_policy(moe_sorting: Callable[..., Any]) -> Callable[..., Any]:
        bind = inspect.signature(moe_sorting).bind

        @wraps(moe_sorting)
        def sort(*args: Any, **kwargs: Any) -> Any:
            if not (policy := vars(pending).pop("policy", 0)):
                return moe_sorting(*args, **kwargs)
            arguments = bind(*args, **kwargs).arguments
            # An engine that asks for a policy keeps it.
            arguments[DISPATCH_POLICY] = arguments.get(DISPATCH_POLICY) or policy
            return moe_sorting(**arguments)

        return sort

    def clearing_policy(two_stages: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(two_stages)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return two_stages(*args, **kwargs)  # It asks again, after the sort.
            finally:
                pending.policy = 0

        return run

    with (
        amending(aiter, amend, note_policy),
        aiter.wrapped("moe_sorting", using_policy),
        aiter.wrapped("fused_moe_2stages", clearing_policy),
    ):
        yield


class _RowIndex:
    def __init__(self, rows: Sequence[TableRow]) -> None:
        self._rows: dict[tuple[Any, ...], list[TableRow]] = defaultdict(list)
        for row in rows:
            dispatch_policy(row)  # A bad cell is refused now, not in the middle of serving.
            self._rows[_key(row.shape.columns(), row.shape.token)].append(row)

    def row_behind(self, call: Call, metadata: Any) -> TableRow | None:
        """The row that AITER used. It may be another activation's, or the next bucket down."""
        rows = self._rows.get(_key(call, call["token"]))
        if not rows and call["token"] == buckets.LARGEST_BUCKET:
            rows = self._rows.get(_key(call, buckets.LARGE_BUCKET))
        keywords = metadata.stage1.keywords
        launched = keywords.get("kernelName", keywords.get("kernelName1"))
        # CK-tile, which takes no name, runs by the row's ksplit.
        used = [
            row
            for row in rows or ()
            if launched == row.candidate.kernel_name1
            or (launched is None and metadata.ksplit == row.candidate.ksplit)
        ]
        own = [row for row in used if row.cells.get("act_type") == str(call["activation"])]
        return next(iter(own + used), None)


def _key(columns: Call, token: int) -> tuple[Any, ...]:
    numbers = (int(columns[name]) for name in _NUMBERS)
    return token, *numbers, *(str(columns[name]) for name in _TYPES)
