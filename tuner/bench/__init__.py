"""`moetune bench`: times a real server with and without a table, and compares its answers."""
