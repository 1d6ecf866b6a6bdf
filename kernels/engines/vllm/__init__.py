"""vLLM: the keys that it asks for, the tuner of its Triton kernel, and our plug-in."""
