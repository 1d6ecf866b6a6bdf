from moetune.kernels.backends.json_configs.weights import INT8_ZERO  # noqa: F401
from moetune.kernels.backends.json_configs.weights import LoadedWeights as VllmWeights  # noqa: F401
