"""Finding a folder by its path or its Hub id, with short errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a `from_pretrained` call's options that say where its files are."""
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def is_hub_id(source: Any) -> bool:
    """`org/name` is a Hub id, unless there is a local folder by that name."""
    return isinstance(source, str) and bool(_REPO_ID.fullmatch(source)) and not Path(source).exists()


@contextmanager
def explain_failure(kind: str, source: str | Path) -> Iterator[None]:
    """Turn a failure to fetch or open `source` into an error that names it and the remedy."""
    try:
        yield
    except CoLMLMError:
        raise
    except Exception as error:  # HTTP clients, safetensors and JSON each raise their own kinds
        if is_hub_id(str(source)):
            message = (
                f"The {kind} {str(source)!r} is not a local folder and could not be downloaded: {first_line(error)}. "
                "Check the name and the connection, run `hf auth login` if it is private, or give a local folder."
            )
        elif Path(source).exists():
            message = f"The {kind} in {source} could not be opened: {first_line(error)}. Check that it is complete."
        else:
            message = f"There is no {kind} at {source}. Give a folder, or a Hub id such as org/name."
        raise CoLMLMError(message) from error


def download(kind: str, repo_id: str, **options: Any) -> Path:
    """A repository's snapshot in the Hub cache. Its files are shared with every other user of the cache."""
    from huggingface_hub import snapshot_download

    with explain_failure(kind, repo_id):
        return Path(snapshot_download(repo_id, **options))


def pin(source: str | Path, revision: str | None = None, cache_dir: Any = None) -> tuple[str, str | None]:
    """A model that was just loaded, named so that it is found again: an absolute path, or a Hub id and its commit."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).exists():
        return str(Path(source).resolve()), None
    cached = try_to_load_from_cache(str(source), "config.json", cache_dir=cache_dir, revision=revision)
    return str(source), Path(cached).parent.name if isinstance(cached, str) else revision
