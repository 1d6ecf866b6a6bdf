"""A blocked MoE layer and router in plain torch."""
