"""What a model's files tell before any server has loaded them. Nothing is downloaded."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

TOKENIZER_FILES = ("tokenizer*", "vocab*", "tekken.json", "*.model", "*.tiktoken")


def weight_bytes(model: str) -> int:
    """The size of a local or cached checkpoint, or 0 if that is unknown."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        folder = Path(model)
        if not folder.is_dir():
            config = try_to_load_from_cache(model, "config.json")
            if not isinstance(config, str):
                return 0
            folder = Path(config).parent
        # A folder may hold the weights twice, in two layouts.
        if (index := folder / "model.safetensors.index.json").is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return sum((folder / shard).stat().st_size for shard in shards)
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return 0


def lacks_tokenizer(model: str) -> bool:
    """Whether the model is a folder with no tokenizer, as one for dummy weights may be."""
    with suppress(OSError):
        folder = Path(model)
        return folder.is_dir() and not any(any(folder.glob(each)) for each in TOKENIZER_FILES)
    return False
