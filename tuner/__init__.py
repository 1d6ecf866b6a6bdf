"""Everything that decides: sources, search, measuring, pools, formats and sweeps."""
