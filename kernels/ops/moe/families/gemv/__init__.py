"""The `gemv` family: matrix-vector products for a few tokens."""
