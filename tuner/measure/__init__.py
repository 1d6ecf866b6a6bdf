"""Compiling, checking and timing, in processes that a bad kernel may take down."""
