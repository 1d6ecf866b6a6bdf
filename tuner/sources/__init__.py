"""From what users have (a table, a model, a server log or a preset) to shapes."""
