"""Runs each layer's search in a process of its own, so that many GPUs do not wait for one core."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from moetune.kernels.errors import MoetuneError
from moetune.tuner.measure.process import Child, ChildFailed
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.search.protocol import Lab, ShapeTask

# A thread pool does not survive a fork.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Searchers:
    """Forks them from one process that has imported the search. The lab stays in this one."""

    def __init__(self) -> None:
        self._forking = threading.Lock()
        self._template: Child | None = None
        self._closed = False
        threading.Thread(target=self._warm_up, name="searchers", daemon=True).start()

    def tune_layer(
        self, tasks: Sequence[ShapeTask], lab: Lab, *, budget: int | None, seed: int
    ) -> None:
        child = None
        try:
            with self._forking:
                child = self._loaded_template().fork()
            request = child.call("search", tasks, budget, seed)
            while request is not None:
                method, arguments = request
                request = child.call("answer", getattr(lab, method)(*arguments))
        except ChildFailed as error:
            if child is not None and not child.killed:
                raise  # by the lab's worker
            raise WorkerLost(f"its search ended: {error}") from error
        finally:
            if child is not None:
                child.kill()

    def close(self) -> None:
        self._closed = True
        if self._template is not None:
            self._template.kill()

    def _warm_up(self) -> None:
        with suppress(MoetuneError, OSError), self._forking:  # The first search will say why.
            self._loaded_template()

    def _loaded_template(self) -> Child:
        if self._template is None or self._template.killed:
            self._template = Child.spawn(ENVIRONMENT)
            if self._closed:
                self._template.kill()
            self._template.call("prepare_to_search")
        return self._template
