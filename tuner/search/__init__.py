"""Chooses which candidates to try, and the winner. It knows no backend, device or database."""
