"""Every name that the user docs have shown, at the path that they gave. Programs rely on these."""

from importlib import import_module
from operator import attrgetter

import pytest

PUBLIC = {
    "moetune": ["Client"],
    "moetune.tuner.formats.audit": ["audit"],
    "moetune.kernels.runtime": ["fused_moe", "prepare", "route", "grounded_top2", "Scales"],
    "moetune.kernels.quant": ["quantize_weight"],
    "moetune.kernels.aiter_patch": ["apply", "Rule"],
    "moetune.kernels.errors": ["MoetuneError", "InputError", "InvalidCandidate", "WrongResult"],
    "moetune.kernels.matches": ["NothingFound", "SeveralMatches"],
    "moetune.kernels.candidates": ["Candidate", "Group", "Option", "Space"],
    "moetune.kernels.results": ["Device", "Timing"],
    "moetune.kernels.backends.protocol": ["Dialect", "Runner"],
    "moetune.kernels.backends.formats": ["Format", "Export", "ExportRequest", "TableFile"],
    "moetune.kernels.backends.logs": ["LogLines", "Log"],
    "moetune.kernels.harness.runner": ["TorchRunner", "Launcher"],
    "moetune.kernels.harness.gpu": ["describe_gpu"],
}


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in PUBLIC.items() for name in names]
)
def test_a_documented_name_is_at_its_documented_path(module, name):
    assert callable(attrgetter(name)(import_module(module)))
