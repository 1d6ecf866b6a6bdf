"""A model's config from its folder or from the Hugging Face Hub. Nothing else is read."""

import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import parse_json, read_document, require_small

# Mistral's own format has only the second.
_CONFIG_FILES = ("config.json", "params.json")
_MODEL_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_HUB_PAGE = "https://huggingface.co/"
_HUB_TIMEOUT_S = 10
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".log", ".out", ".gz", ".xlsx")

# A file's name to its path, or to None if the model has no such file.
_Finder = Callable[[str], Path | None]


def is_model_id(source: str) -> bool:
    """Whether a source looks like a Hub id. A mistyped file name must not go to the Hub."""
    is_file = source.lower().endswith(_FILE_SUFFIXES)
    return not is_file and bool(_MODEL_ID.fullmatch(source.removeprefix(_HUB_PAGE)))


def folder_config(folder: Path) -> object:
    return _config(lambda name: folder / name if (folder / name).is_file() else None)


def hub_config(model_id: str) -> object:
    """The config of `owner/name`, `owner/name@revision`, or the address of the model's page."""
    repo, _, revision = model_id.removeprefix(_HUB_PAGE).partition("@")
    return _config(lambda name: _download(repo, revision or None, name))


def _config(find: _Finder) -> object:
    path = next(filter(None, map(find, _CONFIG_FILES)), None)
    if path is None:
        raise InputError("has no config.json")
    config = _load(path)
    # NVIDIA's checkpoints may describe their quantisation in a file of its own.
    if isinstance(config, dict) and not config.get("quantization_config"):
        path = find("hf_quant_config.json")
        config["quantization_config"] = path and _load(path)
    return config


def _load(path: Path) -> object:
    try:
        return parse_json(read_document(path))
    except InputError as error:
        raise InputError(error.reason, path.name, error.line) from None


def _download(repo: str, revision: str | None, name: str) -> Path | None:
    # Imported here: it takes longer than everything else that `shapes` does.
    from huggingface_hub import errors, hf_hub_download

    try:
        is_offline = not _answers(repo, revision, name)
        return Path(hf_hub_download(repo, name, revision=revision, local_files_only=is_offline))
    except InputError:
        raise
    except errors.GatedRepoError:
        reason = "is gated on the Hugging Face Hub; accept its licence there and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            "is no file here and no model on the Hugging Face Hub (a private one needs HF_TOKEN)"
        )
    except errors.RevisionNotFoundError:
        reason = f"has no revision {revision} on the Hugging Face Hub"
    except errors.LocalEntryNotFoundError as error:
        # A mirror answers with a bare status. Offline, a cached config has to do by itself.
        status = _status(error.__cause__)
        if name != _CONFIG_FILES[0] or status == HTTPStatus.NOT_FOUND:
            return None
        trouble = f"answers {status}" if status else "cannot be reached"
        reason = f"is no file here, and the Hugging Face Hub {trouble}; pass its config.json"
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        reason = f"cannot be fetched from the Hugging Face Hub: {str(error).strip():.200}"
    raise InputError(reason)


def _answers(repo: str, revision: str | None, name: str) -> bool:
    """Whether the Hub answers. A download would retry for half a minute if it does not."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(repo, name, revision=revision)
        size = get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S).size
    except Exception as error:
        return 0 < _status(error) < HTTPStatus.TOO_MANY_REQUESTS
    require_small(size or 0)
    return True


def _status(error: BaseException | None) -> int:
    """The HTTP status behind an error, or 0 if no answer came."""
    return getattr(getattr(error, "response", None), "status_code", 0)
