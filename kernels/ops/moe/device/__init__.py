"""Device code that the kernel families share."""
