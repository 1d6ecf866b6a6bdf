"""Measuring again on this machine: a table, the two sides of a diff, or the machine itself."""
