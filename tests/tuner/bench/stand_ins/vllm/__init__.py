"""Stands in for vLLM: only its server exists."""
