"""Replays a recorded sweep of vLLM's Triton kernel, with no GPU and no torch."""

from collections.abc import Collection

from moetune.kernels import buckets
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import QUANTS, Shape


class ReplayDialect(Dialect):
    name = "replay"
    runner_path = "moetune.kernels.backends.replay.runner:ReplayRunner"
    quants = tuple(QUANTS)
    # No engine reads a replayed winner.
    export_format = "trials"
    needs_gpu = False
    compiles = False

    def bucket(self, token: int) -> int:
        return token

    def serving_bucket(self, token: int, tuned: Collection[int]) -> int | None:
        return buckets.nearest_bucket(token, tuned)

    def refusal(self, shape: Shape) -> str | None:
        return None if shape.kind in self.kinds else super().refusal(shape)


DIALECT = ReplayDialect()
