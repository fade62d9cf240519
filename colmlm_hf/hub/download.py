"""Finding a folder by its path or its Hub id, with short errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(source: str | Path) -> bool:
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
