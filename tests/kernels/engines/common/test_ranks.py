import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from moetune.kernels.engines.common import ranks
from moetune.kernels.engines.common.plugin import Plugin

PLUGIN = Plugin("an engine", "MOETUNE_ENGINE", logging.getLogger(__name__), "", {})


class FirstBallots(Counter):
    """Each rank counts its ballots in a process of its own, where these share one."""

    def __getitem__(self, subject):
        return 1


@pytest.mark.parametrize("terms", ["aaa", "aba"])
def test_ranks_agree_only_on_equal_terms(monkeypatch, terms):
    monkeypatch.setattr(ranks, "_ballots", FirstBallots())
    store = HashStore()

    def vote(rank):
        voters = ranks.Voters(store, rank, len(terms))
        return ranks.agree(PLUGIN, voters, "gate", None, 60, terms[rank])

    with ThreadPoolExecutor(len(terms)) as threads:
        verdicts = list(threads.map(vote, range(len(terms))))
    if terms == "aaa":
        assert verdicts == [None] * 3
    else:
        assert all("differs from another rank's" in str(verdict) for verdict in verdicts)
