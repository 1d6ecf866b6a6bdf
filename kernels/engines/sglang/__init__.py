"""SGLang: the keys that it asks for."""
