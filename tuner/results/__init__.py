"""Which stored winner is in force for a call, and how two sets of them differ."""
