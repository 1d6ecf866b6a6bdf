"""moetune's kernels inside vLLM and transformers: the only code that touches their layers."""
