"""The search's own CPU time, and its loss, on made-up two-stage spaces.

    python -m tests.bench.search_cost

The time is all that the search takes, the made-up kernels' arithmetic included. Random search
over the same space, from the same first guesses, is the peer for the loss.
"""

import random
import time
from statistics import geometric_mean

from tests.tuner.search.driver import tune
from tests.tuner.search.synthetic import OWN_KERNELS, SyntheticRunner, layer

LIBRARIES = 8
AITER_SIZED = {"names": (450, 760)}
CASES = (
    ("450 by 760 names", AITER_SIZED, (64,), 20),
    ("450 by 760 names", AITER_SIZED, tuple(2**power for power in range(14)), 20),
    ("the same, no stage times", AITER_SIZED | {"stage_times": False}, (1, 64, 4096), 20),
    ("48 groups of 50 by 100", OWN_KERNELS, (64,), 20),
    ("48 groups of 50 by 100", OWN_KERNELS, (64,), 60),
    ("48 groups of 50 by 100", OWN_KERNELS, (1, 64, 4096), 40),
)


def random_search_us(runner, shape, budget, chance):
    space = runner.space(shape)
    tried = [space.default, *space.starts]
    groups = chance.choices(space.groups, map(len, space.groups), k=budget - len(tried))
    tried += [group.candidate(*map(chance.choice, group.stages)) for group in groups]
    return min(runner.true_us(shape, candidate) for candidate in tried)


def main():
    tune(SyntheticRunner(), layer(1), budget=5)  # loads Optuna and SciPy
    print(f"{'space':26} shapes  budget  CPU s per 20 trials    loss  random search")
    for name, kind, tokens, budget in CASES:
        shapes, seconds, ours, theirs = layer(*tokens), [], [], []
        for seed in range(LIBRARIES):
            runner, chance = SyntheticRunner(seed, **kind), random.Random(seed)
            for shape in shapes:
                theirs.append(
                    random_search_us(runner, shape, budget, chance) / runner.best_us(shape)
                )
            start = time.process_time()
            run = tune(runner, shapes, budget, seed)
            seconds.append((time.process_time() - start) * 20 / len(run.proposals))
            ours += [
                runner.true_us(d.shape, d.candidate) / runner.best_us(d.shape)
                for d in run.decisions
            ]
        print(
            f"{name:26}{len(shapes):7}{budget:8}{max(seconds):21.2f}"
            f"{geometric_mean(ours) - 1:8.1%}{geometric_mean(theirs) - 1:15.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
