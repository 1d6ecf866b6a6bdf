"""The search space, where a search starts, and the untuned default."""
