"""The `fused` family: both GEMMs of a narrow expert in one kernel."""
