"""Which candidate next, and which one wins. Knows no backend, device or database."""

from collections.abc import Sequence

from moetune.tuner.search.protocol import Lab, ShapeTask

__all__ = ["tune_layer"]


def tune_layer(tasks: Sequence[ShapeTask], lab: Lab, *, budget: int | None, seed: int) -> None:
    """Search the shapes of one layer together, and give `lab` a decision for each.

    `budget` is trials per shape, averaged over the layer; None tries everything. The default,
    shipped and requested candidates count against it, and are tried whatever is left.
    """
    # Commands that only name the protocol should not wait for Optuna and SciPy to load.
    from moetune.tuner.search.layer import LayerSearch

    if tasks:
        LayerSearch(tasks, lab, seed).run(budget)
