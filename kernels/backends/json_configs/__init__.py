"""What the tuners of vLLM's and SGLang's Triton kernels share: configs, and their JSON files."""
