"""From a model's config to the MoE layers of one rank."""
