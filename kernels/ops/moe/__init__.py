"""The fused MoE layer in Triton. `layer` launches one call."""
