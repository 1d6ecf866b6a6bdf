"""Stands in for SGLang: only its server exists."""
