"""A knowledge base as a Hub repository."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.hub.download import explain_failure, is_hub_id
from colmlm_hf.hub.upload import PushOptions, Repo, Upload, size_of
from colmlm_hf.knowledge import compaction, upkeep
from colmlm_hf.knowledge.downloaded import FETCHED, PUBLISHED, is_local_annotator
from colmlm_hf.knowledge.manifest import FORMAT_VERSION, MANIFEST, SEGMENTS, STORE, Manifest
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.rows import all_texts
from colmlm_hf.knowledge.segments import segment_rows
from colmlm_hf.knowledge.store import Store, state
from colmlm_hf.knowledge.writer import holding_still

logger = logging.getLogger(__name__)

_QUESTION = "What would you like to know?"
_REPLACED = (f"{SEGMENTS}/*", "model-*/*", "quantizer-*.faiss")


def _adapter_settings(base: KnowledgeBaseReader) -> dict[str, Any]:
    return json.loads((base._adapter / "colmlm_adapter.json").read_bytes()) if base._adapter.is_dir() else {}


def _backbone(base: KnowledgeBaseReader) -> tuple[str, str | None] | None:
    """Of the base's own adapter, if others can download all that it needs."""
    settings = _adapter_settings(base)
    encoder = settings.get("frozen_encoder")
    public = settings and is_hub_id(settings["backbone"]) and (not encoder or is_hub_id(encoder["name"]))
    return (settings["backbone"], settings["backbone_revision"]) if public else None


def _linked(base: KnowledgeBaseReader, model: str | None, revision: str | None, token: Any) -> Manifest:
    """The manifest, naming a model that others can download: never a folder of this machine."""
    manifest, backbone = base.manifest, _backbone(base)
    if model is None:
        if revision:
            raise CoLMLMError("A model's revision needs the model's name. Give --model too.")
        if is_hub_id(manifest.model) or backbone:
            return manifest
        raise CoLMLMError(
            "Only its own model can search a base, and this one's is not on the Hub. "
            "Push the model first, and name it with --model (model= in Python)."
        )
    Repo.check_name(model)
    with explain_failure("model", model), tempfile.TemporaryDirectory() as folder:
        path = Path(hf_hub_download(model, "config.json", revision=revision, token=token, cache_dir=folder))
        key_space = json.loads(path.read_bytes()).get("key_space")
    if key_space != manifest.key_space:
        raise CoLMLMError(
            f"{model} is not the model that made this base. Push that one, or move the base with `colmlm kb rekey`."
        )
    return replace(manifest, model=model, model_revision=path.parent.name)


def _texts(store: Store, earlier: dict[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """A digest of all documents in order, and whether the `earlier` ones are no longer all among them.

    A changed document moves to the end, so the earlier ones are intact exactly if they are still the first.
    """
    whole, count = hashlib.sha256(), 0
    intact = not (earlier and earlier["count"])
    for count, (_, text) in enumerate(all_texts(store), 1):
        whole.update(hashlib.sha256(text.encode()).digest())
        if earlier and count == earlier["count"]:
            intact = whole.hexdigest() == earlier["sha256"]
    return {"count": count, "sha256": whole.hexdigest()}, not intact


def _files(base: KnowledgeBaseReader, manifest: Manifest) -> dict[str, Path | bytes]:
    """By name, so that nothing else in the folder can leave it: not private.json, nor what someone put there."""
    with base._reading() as db:
        paths = [row.folder / name for row in segment_rows(db, base._store) for name in row.files]
    paths += [base.folder / name for name in (STORE, manifest.quantizer) if name]
    own = (base.folder / manifest.model_folder).rglob("*")
    backbone = _backbone(base)
    paths += [path for path in own if base._adapter not in path.parents or backbone]
    named = {path.relative_to(base.folder).as_posix(): path for path in paths}
    files = {name: path for name, path in named.items() if any(fnmatch(name, pattern) for pattern in FETCHED)}
    return {**files, MANIFEST: manifest.as_json().encode()}


def _earlier(repo: Repo) -> dict[str, Any]:
    """What the last push recorded. Of a base that was uploaded some other way, no document is known to be intact."""
    try:
        published = json.loads(repo.read(PUBLISHED) or b"")
        return {"documents": published["documents"], "history": published["history_holds_removed_text"]}
    except CoLMLMError:
        raise
    except (KeyError, TypeError, ValueError):
        return {"documents": None, "history": repo.has(STORE)}


def _push(base: KnowledgeBaseReader, repo: Repo, manifest: Manifest, squash: Any, question: str | None) -> Upload:
    with holding_still(base) as writer:
        if not base.read_only and not repo.options.dry_run:
            compaction.drop_dead(writer)  # dead keys were computed from text that is gone
        elif stale := sum(bool(part.dead) for part in compaction.ranges(writer)):
            logger.warning(f"The real push would also build {stale} segments again, without the keys of removed text.")
        info, earlier = base.info(), _earlier(repo)
        logger.warning(
            f"A base holds the whole text of its documents, here {info.documents:,}, and their metadata. "
            f"Whoever can read {repo.id} can read them."
        )
        documents, removed = _texts(writer.store, earlier["documents"])
        history = removed or earlier["history"]
        if history:
            logger.warning(f"Older revisions of {repo.id} still hold text that has since been erased or replaced.")
        squashing = not repo.options.dry_run and (history and squash() if callable(squash) else bool(squash))
        files = _files(base, manifest)
        sums = {name: [size_of(content), checksum(content)] for name, content in sorted(files.items())}

        def published(history: bool) -> dict[str, bytes]:
            record = {"format_version": FORMAT_VERSION, "documents": documents, "history_holds_removed_text": history}
            return {PUBLISHED: json.dumps({**record, "files": sums}, indent=1).encode()}

        model, revision = (manifest.model, manifest.model_revision) if manifest.model else _backbone(base) or ("", None)
        metadata = {"library_name": "colmlm-hf", "base_model_relation": "adapter", "tags": ["colmlm", "faiss"]}
        described = {**info, "model": manifest.model, "model_revision": revision, "question": question or _QUESTION}
        upload = repo.commit(
            {**files, **published(history), **card(repo, metadata, {"base_model": model}, **described)}, _REPLACED
        )
    if squashing:
        upload.commit = repo.squash()
        if history:  # only now, so that a failed squash is offered again
            upload.commit = Repo(repo.kind, repo.id, repo.options).commit(published(history=False)).commit
    elif squash is True:
        logger.warning("The real push would then squash the branch's history.")
    elif history:
        logger.warning("To drop them, push again with --squash (squash=True in Python). That cannot be undone.")
    upload.history_holds_removed_text = history and not squashing
    return upload


def push_base(
    base: KnowledgeBaseReader,
    repo_id: str,
    model: str | None,
    model_revision: str | None,
    squash: bool | Callable[[], bool],
    question: str | None,
    options: PushOptions,
) -> Upload:
    base._check_not_empty()
    repo = Repo("knowledge base", repo_id, options)
    manifest, to_its_origin = _linked(base, model, model_revision, options.token), base._repo_id == repo.id
    if to_its_origin and repo.has_moved_on_from(base.folder.name):
        raise CoLMLMError(
            f"{repo.id} has changed since this copy of it, and the push would undo that, erasures included. "
            "Push to a new --revision, or make the changes again over its latest commit."
        )
    with holding_still(base) as writer, writer.store.reading() as db:
        spans = state(db, "spans")
    if local_spans := is_local_annotator(spans):
        logger.warning(f"The span annotator {spans} is not on the Hub, so the published base has the default one.")
    if not (base._store.layer or local_spans or (base.read_only and _has_dead_keys(base))):
        return _push(base, repo, manifest, squash, question)
    with tempfile.TemporaryDirectory() as folder:  # a copy, without what must not go along
        upkeep.merge([base], Path(folder))
        copy = KnowledgeBaseReader(folder)
        if local_spans:
            with copy._store.writing() as db:
                db.execute("UPDATE state SET spans = NULL")
        upload = _push(copy, repo, replace(manifest, id=copy.manifest.id), squash, question)
    if to_its_origin and base._store.layer and upload.commit:
        logger.warning(f"The layer {base.layer} keeps you at the older commit. Move it away to follow {repo.id} again.")
    return upload


def _has_dead_keys(base: KnowledgeBaseReader) -> bool:
    with holding_still(base) as writer:
        return any(part.dead for part in compaction.ranges(writer))
