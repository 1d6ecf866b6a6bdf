"""The `tile`, `swap` and `scaled` families: a grouped GEMM with a program for each tile."""
