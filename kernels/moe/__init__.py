"""The fused MoE layer in Triton. `variants`, `space` and `defaults` need no torch."""
