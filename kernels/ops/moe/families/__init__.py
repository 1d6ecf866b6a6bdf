"""The kernel families. Each has its kernels, its variants and its rules."""
