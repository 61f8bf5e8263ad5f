"""File access for a Hugging Face model: a local directory, or hf:OWNER/NAME on the hub."""

__lazy_modules__ = ["huggingface_hub"]

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from .. import UserError

HUB_PREFIX = "hf:"
CONFIG_FILE = "config.json"
MODEL_CARD_FILE = "README.md"
ADAPTER_CONFIG_FILE = "adapter_config.json"  # marks a PEFT adapter, such as a LoRA


def get_repository_id(path: str | Path) -> str | None:
    """Return OWNER/NAME for hf:OWNER/NAME, and None for a local path."""
    if not str(path).startswith(HUB_PREFIX):
        return None
    return Path(path).as_posix().removeprefix(HUB_PREFIX)


def is_hf_model(path: str | Path) -> bool:
    if get_repository_id(path) is not None:
        return True
    if Path(path, "best.pt").exists():  # a run's directory, even if it also holds an export
        return False
    return Path(path, CONFIG_FILE).is_file() or Path(path, ADAPTER_CONFIG_FILE).is_file()


def find_file(path: str | Path, filename: str) -> Path | None:
    """Return the local path of one of the model's files, or None if the model has no such file."""
    repository_id = get_repository_id(path)
    if repository_id is not None:
        return download_file(repository_id, filename)
    file_path = Path(path, filename)
    return file_path if file_path.is_file() else None


def fetch_file(path: str | Path, *filenames: str) -> Path:
    """Return the local path of the first of `filenames` that the model has."""
    for filename in filenames:
        if file_path := find_file(path, filename):
            return file_path
    if get_repository_id(path) is not None and huggingface_hub.is_offline_mode():
        raise UserError(
            f"Cannot download {filenames[0]} of {path}: HF_HUB_OFFLINE is set, and the file is not "
            "in the cache. Unset HF_HUB_OFFLINE."
        )
    raise UserError(f"{path} has no {filenames[0]}. Check the name, or use another model.")


def download_file(repository_id: str, filename: str) -> Path | None:
    """Download into the Hugging Face cache, with the library's retries. A file that the cache
    holds, or records as absent, needs no request."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository_id):
        raise UserError(f"hf:{repository_id} is not a repository ID. Write it as hf:OWNER/NAME.")
    cached_path = huggingface_hub.try_to_load_from_cache(repository_id, filename)
    if isinstance(cached_path, str):
        return Path(cached_path)
    if cached_path is huggingface_hub._CACHED_NO_EXIST or huggingface_hub.is_offline_mode():
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(repository_id, filename))
    except Exception as error:  # the exception classes depend on the hub's HTTP library
        cause = error.__cause__ or error
        response = getattr(cause, "response", None)
        status_code = getattr(response, "status_code", None)
        if status_code in (401, 403):  # the same status for a missing and for a private model
            raise UserError(
                f"The hub has no public model {repository_id}. Check the name, or for a private "
                "model run `hf auth login`."
            ) from None
        if status_code == 404:
            cache_file_absence(repository_id, filename)
            return None
        reason = f"HTTP {status_code}" if status_code else " ".join(repr(cause).split())
        raise UserError(
            f"Cannot download {filename} of hf:{repository_id} ({reason}). Its first use needs the "
            "network and free disk space. To use only cached files, set HF_HUB_OFFLINE=1."
        ) from None


def cache_file_absence(repository_id: str, filename: str) -> None:
    """Record a missing file in the cache's `.no_exist` directory, so that the model later opens
    offline. huggingface_hub does so only if the 404 has the hub's headers, which a mirror may omit.
    """
    config_path = huggingface_hub.try_to_load_from_cache(repository_id, CONFIG_FILE)
    if isinstance(config_path, str):
        snapshot_directory = Path(config_path).parent
        marker_directory = snapshot_directory.parents[1] / ".no_exist" / snapshot_directory.name
        with suppress(OSError):  # a read-only cache
            marker_directory.mkdir(parents=True, exist_ok=True)
            (marker_directory / Path(filename).name).touch()


def parse_json_file(file_path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file_path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{file_path} is not a JSON object ({error}). Correct it, or copy it again."
        ) from None


def read_json(path: str | Path, filename: str) -> dict[str, Any]:
    return parse_json_file(fetch_file(path, filename))


def read_optional_json(path: str | Path, filename: str) -> dict[str, Any]:
    """Return an empty dict if the model has no such file."""
    file_path = find_file(path, filename)
    return parse_json_file(file_path) if file_path else {}


def read_hf_config(path: str | Path) -> dict[str, Any]:
    """Return config.json. Reject a PEFT adapter, whose weights only modify another model's."""
    # A directory can hold both. Then `transformers` applies the adapter, so do not ignore it.
    may_be_adapter = get_repository_id(path) is None or not find_file(path, CONFIG_FILE)
    if may_be_adapter and find_file(path, ADAPTER_CONFIG_FILE):
        raise UserError(
            f"{path} is a PEFT adapter, not a complete model, so merge it first: call "
            "AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload(), and save the "
            "result and its tokenizer to a new directory. See docs/ecosystem.md."
        )
    return read_json(path, CONFIG_FILE)


@contextmanager
def translate_read_errors(path: str | Path) -> Iterator[None]:
    """Raise a UserError for any exception that a corrupt or incomplete file causes."""
    try:
        yield
    except (UserError, OSError, MemoryError, RuntimeError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"Cannot read the model {path} ({cause}). Copy it again.") from error
