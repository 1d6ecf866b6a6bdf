"""The router in Triton: an optional grounding GEMM, top-k selection and softmax."""
