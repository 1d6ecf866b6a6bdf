import math
import time

import pytest

from moetune.tuner.sweep.backlog import Backlog, divide
from tests.tuner.simulated.rig import layer

LONG, SHORT = layer(1, 2, 4, 8, 16, 32), layer(1, 2, model_dim=128)


@pytest.mark.parametrize(
    ("workers", "jobs"),
    [
        (1, [LONG, SHORT]),
        (2, [LONG, SHORT]),
        (3, [LONG[:3], LONG[3:], SHORT]),
        (4, [LONG[:2], LONG[2:4], LONG[4:], SHORT]),
        (64, [(shape,) for shape in LONG + SHORT]),
    ],
)
def test_layers_are_split_only_for_workers_that_would_idle(workers, jobs):
    assert divide(reversed(SHORT + LONG), workers) == jobs


def test_a_job_gets_its_share_of_the_time():
    now = time.monotonic()
    backlog = Backlog([LONG, SHORT], deadline=now + 8000)

    assert backlog.take(workers=1) == (LONG, pytest.approx(now + 6000, abs=60))
    assert backlog.take(workers=1) == (SHORT, pytest.approx(now + 8000, abs=60))


def test_a_job_that_is_put_back_is_not_done():
    backlog = Backlog([LONG], deadline=math.inf)
    job, _ = backlog.take(workers=1)
    assert backlog.take(workers=1) is None
    backlog.put_back(job)

    assert not backlog.wait_until_done(0)
    assert backlog.take(workers=1) == (LONG, math.inf)
    backlog.finish()
    assert backlog.wait_until_done(0)
