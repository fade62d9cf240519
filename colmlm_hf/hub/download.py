"""Finding a folder by its path or its Hub id, with short errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_UNREACHABLE = "the Hub cannot be reached. Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
_NOT_FOUND = "there is no such repository, or it is private. Check the name, or run `hf auth login`"
# By the name of an error's class or of one of its bases, since the HTTP client differs between the library's releases.
_CAUSES = {
    "GatedRepoError": "it is gated. Ask for access on its page, and run `hf auth login`",
    "RevisionNotFoundError": "it has no such revision. Check the branch, tag or commit",
    "RepositoryNotFoundError": _NOT_FOUND,
    "DatasetNotFoundError": _NOT_FOUND,
    "HFValidationError": "that is not a repository's name. Write it like org/name",
    "OfflineModeIsEnabled": _UNREACHABLE,
    "RemoteProtocolError": "the connection broke. Try again",
    "TransportError": _UNREACHABLE,
}
_STATUSES = {
    401: "the Hub does not accept the token. Run `hf auth login`",
    403: "the token has no right to that. Use one that may read or write this repository",
    412: "someone else has pushed to it meanwhile. Try again",
    429: "the Hub is limiting requests (HTTP 429). Wait a few minutes; `hf auth login` raises the limit",
}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a `from_pretrained` call's options that say where its files are."""
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def is_hub_id(source: Any) -> bool:
    """`org/name` is a Hub id, unless there is a local folder by that name."""
    return isinstance(source, str) and bool(REPO_ID.fullmatch(source)) and not Path(source).exists()


def hub_fault(error: BaseException) -> str:
    """The cause and the remedy of a failed request, which libraries wrap in errors of their own."""
    cause: BaseException | None = error
    uncached = False
    while cause is not None:
        names = [kind.__name__ for kind in type(cause).__mro__]
        if known := next((_CAUSES[name] for name in names if name in _CAUSES), None):
            return known
        if (status := getattr(getattr(cause, "response", None), "status_code", 0)) in _STATUSES:
            return _STATUSES[status]
        if status >= 500:
            return f"the Hub failed (HTTP {status}). Try again later"
        uncached |= "LocalEntryNotFoundError" in names
        cause = cause.__cause__ or cause.__context__
    if uncached:
        return "it is not in the cache. Download it once, with a connection and without local_files_only"
    return f"{first_line(error)}. Check that it is the right repository, and try again"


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
                f"The {kind} {str(source)!r} is not a local folder and could not be downloaded: {hub_fault(error)}."
            )
        elif Path(source).exists():
            message = f"The {kind} in {source} could not be opened: {first_line(error)}. Check that it is complete."
        else:
            message = f"There is no {kind} at {source}. Give a folder, or a Hub id such as org/name."
        raise CoLMLMError(message) from error


def download(kind: str, repo_id: str, marker: str | None = None, **options: Any) -> Path:
    """A repository's snapshot in the Hub cache. Its files are shared with every other user of the cache.

    `marker` is a small file that this kind always has. Without it, nothing else is fetched.
    """
    from huggingface_hub import snapshot_download

    with explain_failure(kind, repo_id):
        if marker and not Path(snapshot_download(repo_id, **{**options, "allow_patterns": marker}), marker).exists():
            raise CoLMLMError(f"{repo_id} is not a {kind}: it has no {marker}. Check the name.")
        return Path(snapshot_download(repo_id, **options))


def pin(source: str | Path, revision: str | None = None, cache_dir: Any = None) -> tuple[str, str | None]:
    """A model that was just loaded, named so that it is found again: an absolute path, or a Hub id and its commit."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).exists():
        return str(Path(source).resolve()), None
    cached = try_to_load_from_cache(str(source), "config.json", cache_dir=cache_dir, revision=revision)
    return str(source), Path(cached).parent.name if isinstance(cached, str) else revision
