"""Publishing a set of files as one commit, so that no revision has a part of them."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_url
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.hub.download import REPO_ID, hub_fault

logger = logging.getLogger(__name__)

# The file that tells a kind, in the order of trying: an annotator may have a config.json too.
MARKERS = {"knowledge base": "facts.sqlite", "annotator": "colmlm_annotator.json", "model": "config.json"}
_REPO_TYPES = {"corpus": "dataset", "Space": "space", "metric": "space"}
Files = Mapping[str, Path | bytes]


@dataclass(frozen=True)
class PushOptions:
    """What every `push_to_hub` takes."""

    private: bool | None = None
    revision: str | None = None  # a branch, which is made if it is new
    token: str | bool | None = None
    commit_message: str | None = None
    license: str | None = None  # for the card, as the Hub spells it
    dry_run: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        if unknown := sorted(options.keys() - {one.name for one in fields(cls)}):
            raise CoLMLMError(f"push_to_hub has no option {unknown}. Check the spelling.")
        return cls(**options)


@dataclass
class Upload:
    """What a push did, or with `dry_run` would do."""

    kind: str
    repo_id: str
    url: str
    commit: str | None = None
    uploaded: list[str] = field(default_factory=list)
    uploaded_bytes: int = 0
    unchanged: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    history_holds_removed_text: bool = False  # of a knowledge base


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _is_same(content: Path | bytes, remote: Any) -> bool:
    if remote is None or remote.size != size_of(content):
        return False
    if remote.lfs:
        return remote.lfs.sha256 == checksum(content)
    data = content if isinstance(content, bytes) else content.read_bytes()
    return remote.blob_id == hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


class Repo:
    """A repository as it is before a push. Making one changes nothing on the Hub."""

    def __init__(self, kind: str, repo_id: str, options: PushOptions) -> None:
        self.kind, self.id, self.options = kind, repo_id, options
        self.type = _REPO_TYPES.get(kind, "model")
        self._api = HfApi(token=options.token)
        self._head: str | None = None
        self._files: dict[str, Any] = {}
        self._is_new_branch = False
        if not options.dry_run and not (isinstance(options.token, str) or (options.token is not False and get_token())):
            raise CoLMLMError("Pushing needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with self._explained():
            validate_repo_id(repo_id)
            if "/" not in repo_id:
                self.id = f"{self._api.whoami()['name']}/{repo_id}"
        try:
            with self._explained():
                self._look()
        except CoLMLMError as error:
            if not options.dry_run or error.__cause__ is None:
                raise
            logger.warning(f"{error} This dry run takes it for a new repository.")

    @staticmethod
    def check_name(repo_id: str) -> None:
        """Of another repository, which a card will link to."""
        if not REPO_ID.fullmatch(repo_id):
            raise CoLMLMError(f"{repo_id!r} is not a Hub id. Write it like org/name.")

    @property
    def endpoint(self) -> str:
        return self._api.endpoint

    def file_url(self, name: str) -> str:
        return hf_hub_url(self.id, name, repo_type=self.type, revision=self.options.revision)

    def has_moved_on_from(self, commit: str) -> bool:
        return self._head not in (None, commit) and not self._is_new_branch

    def has(self, name: str) -> bool:
        return name in self._files

    @property
    def _where(self) -> dict[str, Any]:
        return {"repo_id": self.id, "repo_type": self.type}

    @property
    def url(self) -> str:
        return f"{self.endpoint}/{'' if self.type == 'model' else f'{self.type}s/'}{self.id}"

    @contextmanager
    def _explained(self, action: str = "push to", outcome: str = "") -> Iterator[None]:
        try:
            yield
        except CoLMLMError:
            raise
        except Exception as error:  # the HTTP client's kinds, and the library's around them
            raise CoLMLMError(f"Cannot {action} {self.id}: {hub_fault(error)}.{outcome}") from error

    def _look(self) -> None:
        try:
            try:
                info = self._api.repo_info(**self._where, revision=self.options.revision)
            except RevisionNotFoundError:
                info, self._is_new_branch = self._api.repo_info(**self._where), True
        except RepositoryNotFoundError:
            return
        if self.options.private is not None and self.options.private != info.private:
            raise CoLMLMError(
                f"{self.id} is {'private' if info.private else 'public'} already, which a push does not change. "
                "Change it in the repository's settings, or give another name."
            )
        tree = self._api.list_repo_tree(**self._where, revision=info.sha, recursive=True)
        self._head, self._files = info.sha, {entry.path: entry for entry in tree if hasattr(entry, "blob_id")}
        held = next((kind for kind, marker in MARKERS.items() if marker in self._files), None)
        if self.type == "model" and held not in (None, self.kind if self.kind in MARKERS else "annotator"):
            raise CoLMLMError(f"{self.id} holds another kind ({held}). Give the {self.kind} a repository of its own.")

    def read(self, name: str) -> bytes | None:
        if name not in self._files:
            return None
        with self._explained(), tempfile.TemporaryDirectory() as folder:
            path = self._api.hf_hub_download(**self._where, filename=name, revision=self._head, cache_dir=folder)
            return Path(path).read_bytes()

    def commit(self, files: Files, replaces: Sequence[str] = ()) -> Upload:
        """Upload those of `files` that differ, and delete other files that match a pattern in `replaces`."""
        upload = Upload(self.kind, self.id, self.url, None if self.options.dry_run else self._head)
        for name, content in sorted(files.items()):
            (upload.unchanged if _is_same(content, self._files.get(name)) else upload.uploaded).append(name)
        upload.uploaded_bytes = sum(size_of(files[name]) for name in upload.uploaded)
        upload.deleted = [
            name for name in self._files if name not in files and any(fnmatch(name, one) for one in replaces)
        ]
        if self.options.dry_run:
            return upload
        with self._explained(outcome=" No part of this push is in it."):
            self._prepare()
            operations: list[Any] = [CommitOperationAdd(name, files[name]) for name in upload.uploaded]
            if operations := operations + [CommitOperationDelete(name) for name in upload.deleted]:
                upload.commit = self._api.create_commit(
                    **self._where,
                    operations=operations,
                    commit_message=self.options.commit_message or f"Upload the {self.kind}",
                    revision=self.options.revision,
                    parent_commit=self._head,  # what was skipped as unchanged is so only in that commit
                ).oid
        return upload

    def _prepare(self) -> None:
        if self._head is None:
            sdk = {"Space": "gradio", "metric": "static"}.get(self.kind)
            self._api.create_repo(**self._where, private=self.options.private, space_sdk=sdk, exist_ok=True)
        if self.options.revision and (self._head is None or self._is_new_branch):
            self._api.create_branch(**self._where, branch=self.options.revision, revision=self._head, exist_ok=True)

    def squash(self) -> str | None:
        """Replace the branch's history by one commit, and return that."""
        with self._explained("squash", " The push is done, and the older revisions are still there."):
            self._api.super_squash_history(**self._where, branch=self.options.revision)
            return self._api.repo_info(**self._where, revision=self.options.revision).sha
