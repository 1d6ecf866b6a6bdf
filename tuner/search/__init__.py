"""Which candidate next, and which one wins. Knows no backend, device or database."""
