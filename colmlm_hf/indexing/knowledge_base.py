"""The public `KnowledgeBase`: the reader, with the methods that write or need a model on top."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from colmlm_hf.corpus.documents import check_text, check_value
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing import editing, importing, rekeying, spanning
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.forgetting.forget import Forgetting
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.jobs import IndexOptions, add_note, index_sources
from colmlm_hf.indexing.readers import ReadOptions, find_sources
from colmlm_hf.knowledge import auditing, copying, kinds, upkeep, verifying
from colmlm_hf.knowledge.copying import Progress
from colmlm_hf.knowledge.private import Private
from colmlm_hf.knowledge.reader import KnowledgeBaseReader, as_base
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import citations
from colmlm_hf.knowledge.writer import STAGING, holding_still, writing

# Modules that need torch are imported where they are used, so that listing a base starts quickly.

logger = logging.getLogger(__name__)
_ACCESS_OPTIONS = {"cache_dir", "local_files_only", "token"}


class KnowledgeBase(KnowledgeBaseReader):
    """Documents, their facts and the facts' keys, in one folder. A change is stored when its method returns."""

    _model: Any = None
    _access_options: Mapping[str, Any] = {}  # those that it was opened with hold for its model too
    _model_loader: Callable[[], Any] | None = None  # the command's way to load it, when it is first needed
    _loaded_for: str | None = None  # the key space whose own model `_model` is

    @classmethod
    def create(cls, folder: str | Path, model: Any, tokenizer: Any, key_recipe: str | None = None) -> Self:
        """Start an empty base for `model`. `key_recipe="paper"` takes the paper's keys in place of the model's own."""
        from colmlm_hf.indexing.creating import check_model, start_base

        draft = start_base(Path(folder), check_model(model), tokenizer, key_recipe)
        copying.finish(draft)
        return cls.from_pretrained(draft.store.folder, model=model)

    @classmethod
    def from_pretrained(cls, source: str | Path, *, model: Any = None, **options: Any) -> Self:
        """Open a folder, a Hub repository, or a layer over either.

        Args:
            model: Makes the keys when the base is changed or searched; by default `load_model()`, on first need.
            allow_stale_keys: Accept a model that was trained further since it made the keys, and report the drift.
            layer: A folder for changes, which leaves the base as it is. A read-only base has one by default.
            nprobe: How many lists of an IVF index a search reads. More is slower, and misses less.
            revision, token, cache_dir, local_files_only: As for any download from the Hub.
        """
        base = super().from_pretrained(source, **options)
        base._model = model
        base._access_options = {name: options[name] for name in options.keys() & _ACCESS_OPTIONS}
        return base

    @classmethod
    def merge(
        cls,
        parts: Sequence[Any],
        folder: str | Path,
        *,
        index_factory: str | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Join bases of one model, such as shards, in a new folder. The first one's facts keep their ids."""
        if isinstance(parts, str | Path) or not parts:
            raise CoLMLMError("Give a list of the bases to merge.")
        bases = [as_base(part) for part in parts]
        private = Private.read(*(place for base in bases for place in (base._store.own, base.folder)))
        sieve = Memory(private).sift if len(bases) > 1 else None  # one part may hold what another has forgotten
        upkeep.merge(bases, Path(folder), index_factory, private, sieve, progress)
        merged = cls.from_pretrained(Path(folder))
        if missing := merged.info().facts_without_keys:
            logger.warning(f"{missing} facts near erased text cannot be found until `colmlm kb rekey`.")
        return merged

    @classmethod
    def import_index(
        cls, source: str | Path, folder: str | Path, model: Any, tokenizer: Any, progress: Progress | None = None
    ) -> Self:
        """Start a base in `folder` that searches the downloaded index of the paper's release where it lies."""
        from colmlm_hf.indexing.creating import check_model

        importing.adopt(*importing.discover(source), Path(folder), check_model(model), tokenizer, progress)
        return cls.from_pretrained(Path(folder), model=model)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        model: str | None = None,
        model_revision: str | None = None,
        squash: bool | Callable[[], bool] = False,
        question: str | None = None,
        **options: Any,
    ) -> Any:
        """Publish the base, with its documents' text and a layer's changes, as one commit. See docs/hub.md.

        Args:
            model, model_revision: The Hub id of the model that made it, if the base does not know that already.
            squash: Then drop the branch's older revisions. A function is asked only if they hold removed text.
            question: For the card's example.
            private, revision, token, commit_message, license, dry_run: As for every `push_to_hub` of this package.
        """
        from colmlm_hf.indexing.publishing import PushOptions, push_base

        self._need_documents("published")
        return push_base(self, repo_id, model, model_revision, squash, question, PushOptions.of(options))

    def load_model(self, device: str = "cpu", dtype: Any = "float32") -> tuple[Any, Any]:
        """The model that made this base, and its tokenizer. No remote code is run."""
        from colmlm_hf.indexing.creating import load_own_model

        self._stamp()
        self._model, tokenizer = load_own_model(
            self.folder, self.manifest, device=device, dtype=dtype, **self._access_options
        )
        self._loaded_for = self.manifest.key_space
        return self._model, tokenizer

    def save_pretrained(self, folder: str | Path, *, private: bool = False) -> None:
        """Write a compact copy that can be changed, with a layer's changes in it.

        The hashes that keep forgotten facts out go along only with `private`, since they must not be published.
        """
        hashes = Private.read(self._store.own, self.folder)
        upkeep.merge([self], Path(folder), private=hashes if private else None)
        if not private and hashes.marks:
            logger.warning("The copy does not know what was forgotten. For a backup, save with private=True.")

    def search(self, question: str, k: int = 5) -> list[Record]:
        """The `k` facts that answer the question best, in order, each with its `score`. No threshold."""
        if k < 1:
            raise CoLMLMError(f"k is {k}. Ask for at least one fact.")
        self._check_not_empty()
        return self._encoder().search(question, k)

    def add_documents(self, documents: Any, progress: Progress | None = None, **options: Any) -> Record:
        """Index corpus rows, a `datasets` Dataset, files, folders, globs or a Hub data set.

        Unchanged documents are skipped and changed ones replaced, with their edits kept. A faulty source is left out
        whole; once the others are in, an error names it, and holds the report as `error.report`. `progress` is called
        with the characters done and their total. The options are those of `colmlm index` (docs/knowledge-base.md).
        """
        groups = [{field.name for field in fields(kind)} - {"verbatim"} for kind in (ReadOptions, IndexOptions)]
        if unknown := sorted(options.keys() - groups[0] - groups[1]):
            raise CoLMLMError(f"add_documents has no option {unknown}. Check the spelling.")
        reading, indexing = ({name: options[name] for name in group & options.keys()} for group in groups)
        found = find_sources(documents, ReadOptions(**reading), exclude=[self.folder])
        return index_sources(self, self._encoder(), found, IndexOptions(**indexing), progress)

    def add(
        self, text: str, *, title: str = "", values: Sequence[str] = (), allow_forgotten: bool = False
    ) -> list[Record]:
        """Add a sentence as a document of its own, and return its facts: the `values` in it, else its spans."""
        document_id = add_note(self, self._encoder(), text, title, values, allow_forgotten)
        return self.list_facts(document_id)

    def edit(self, fact_id: int, value: str) -> Record:
        """Correct a fact, and return its citation. The keys that were computed from the old text are renewed."""
        fact_id, value = editing.as_fact_id(fact_id), check_value(value).strip()
        with writing(self) as writer:
            if self._imported is not None and not importing.change(self._imported, writer, {fact_id: value}):
                return self._imported.citation(fact_id) or Record()
            editing.change_facts(writer, self._encoder(), {fact_id: value})
            with self._reading() as db:
                return next(citations(db, [fact_id]))

    def delete(self, fact_ids: int | Iterable[int] = (), *, document_id: str | None = None, rekey: bool = True) -> int:
        """Erase facts, or a document with all of its facts, and return how many facts went. Other mentions stay.

        Keys that were computed from the erased text are renewed. With `rekey=False`, or if the model cannot be loaded,
        they are dropped until the next `rekey()`.
        """
        listed = fact_ids if isinstance(fact_ids, Iterable) and not isinstance(fact_ids, str) else [fact_ids]
        values = dict.fromkeys(map(editing.as_fact_id, listed))
        if values and document_id is not None:
            raise CoLMLMError("Give fact ids or a document's id, not both.")
        with writing(self) as writer:
            if document_id is None:
                own = values if self._imported is None else importing.change(self._imported, writer, values)
                editing.change_facts(writer, self._encoder(rekey), own)
                return len(values)
            if self._imported is not None and (entries := self._imported.entries_of(str(document_id))):
                return importing.store_changes(self._imported, writer, dict.fromkeys(entries))
            with self._reading() as db:
                number = self._document(db, document_id)
            return editing.delete_document(writer, number, str(document_id))

    def forget(
        self,
        question: str | None = None,
        *,
        subject: str | None = None,
        values: Sequence[str] = (),
        confirm: Callable[[Record], bool] | None = None,
        rekey: bool = True,
    ) -> Record:
        """Erase every copy of the fact that answers a question, and ask again; with only a `subject`, all of a person.

        `subject` and `values` say whose fact is meant and how it is spelt, where the question does not find it.
        `confirm` is shown what was found, and nothing is erased unless it returns true. See docs/forgetting.md.
        """
        self._need_documents("searched for every copy of a fact")
        return Forgetting(self, self._encoder(rekey), question).run(subject, values, confirm)

    def audit(self, text: str) -> list[Record]:
        """Where `text` still is, in stored documents and in the bytes of the base's files. Empty if it is nowhere."""
        self._need_documents("audited")
        if not (text := check_text(text, "The text").strip()):
            raise CoLMLMError("The text to audit is blank. Give a name or a value.")
        with holding_still(self) as writer:
            finds = list(auditing.in_documents(writer.store, text))
            if len(text.encode()) < auditing.MIN_BYTES:
                logger.warning(f"{text!r} is too short to look for among the bytes of keys; only stored text was read.")
                return finds
            for folder in dict.fromkeys([writer.store.own, self.folder]):
                finds += auditing.in_files(folder, text, self.manifest.model_folder)
        return finds

    def verify(self) -> Record:
        """Check the base, and build damaged segments and keys again. Returns `ok`, `repaired` and `damage`."""
        with holding_still(self) as writer:
            report = verifying.verify(writer, repair=not self.read_only or bool(writer.store.layer))
            if report.repaired:
                try:
                    rekeying.fill_in(writer, self._encoder(), None)
                except CoLMLMError as error:
                    report.update(ok=False, damage=[*report.damage, f"{error} Then run `colmlm kb rekey`."])
        return report

    def compact(
        self, *, index_factory: str | None = None, quantize: bool = False, progress: Progress | None = None
    ) -> None:
        """Build the index as one segment with no dead keys, and give back the space of what was erased.

        `index_factory` is FAISS's string for the kind of index, or "auto". `quantize` drops the exact keys for good.
        """
        with writing(self) as writer:
            if self.read_only:
                logger.warning("The base is read-only, so only its layer is compacted. `colmlm kb merge` copies both.")
            kind = None if index_factory == "auto" else index_factory
            if shortage := kinds.too_few(kind, upkeep.count_keys(writer), self.manifest.dimension):
                raise CoLMLMError(f"{shortage} Choose a smaller kind.")
            if index_factory:
                upkeep.set_factory(writer, index_factory)
            if quantize and not self.manifest.quantizer:
                upkeep.quantize(writer, progress=progress)
            else:
                upkeep.compact(writer, progress)
        self._stamp()

    def rekey(
        self,
        model: Any = None,
        tokenizer: Any = None,
        *,
        respan: bool = False,
        spans: str | Path | None = None,
        out: str | Path | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Compute all keys with `model`, in place or in the new folder `out`, and return that base.

        Fact ids and edits stay, and an interrupted call carries on. `respan` finds the spans anew, as the base
        last did or with the annotator `spans`. With no arguments, it only gives keys to the facts that lack one.
        """
        if spans is not None and not respan:
            raise CoLMLMError("--spans says what finds the spans anew. Give --respan too.")
        if respan:
            spans = spanning.checked_name(spanning.recorded(self._store) if spans is None else spans)
        if model is None and not respan and out is None:
            with writing(self) as writer:
                rekeying.fill_in(writer, self._encoder(), progress)
            return self
        from colmlm_hf.indexing.creating import check_model

        self._need_documents("rekeyed")
        if self.read_only and out is None:
            raise CoLMLMError("A read-only base cannot be rekeyed in place. Give a new folder with --out.")
        model = self._key_model() if model is None else model
        tokenizer = tokenizer or check_model(model)._own_tokenizer() or self.tokenizer
        with holding_still(self) as writer:
            if writer.manifest.quantizer:
                logger.warning("The new keys are exact. `colmlm kb compact --quantize` quantizes them again.")
            folder = self.folder / STAGING if out is None else Path(out).expanduser().absolute()
            draft = rekeying.draft_for(
                writer, folder, check_model(model), tokenizer, str(spans) if respan else None, progress
            )
            if out is not None:
                writer.private.write(folder)
                copying.finish(draft)
                return self.from_pretrained(folder, model=model)
            copying.switch(writer, draft)
        self._stamp()
        self._model, self._loaded_for = model, None
        return self

    def _key_model(self) -> Any:
        if self._model is None or self._loaded_for not in (None, self.manifest.key_space):
            self._model = self._model_loader() if self._model_loader else self.load_model()[0]
        return self._model

    @cached_property
    def _span_finder(self) -> spanning.SpanFinder:
        return spanning.SpanFinder()

    def _encoder(self, with_model: bool = True) -> KeyEncoder:
        return KeyEncoder(self, self._key_model if with_model else None, self._span_finder)
