"""moetune's own kernels: the MoE layer and the router, for GPUs and for a CPU."""
