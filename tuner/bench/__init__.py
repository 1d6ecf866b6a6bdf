"""`moetune bench`: times an engine's real server with and without a table, and compares answers."""
