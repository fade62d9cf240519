"""`forget`: find the copies, show them, erase them, and ask again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from colmlm_hf.corpus.documents import check_text, check_value
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.forgetting.copies import value_places
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.forgetting.names import Name, name_of
from colmlm_hf.indexing.forgetting.owners import Reading
from colmlm_hf.indexing.forgetting.plan import Plan, documents_naming
from colmlm_hf.indexing.forgetting.question import meaning, names_in
from colmlm_hf.indexing.forgetting.spellings import full_form, marks_of, probes_of
from colmlm_hf.indexing.rewriting import GAP
from colmlm_hf.knowledge import compaction
from colmlm_hf.knowledge.private import Private
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.records import Record, lookup_record
from colmlm_hf.knowledge.rows import StoredFact, read_document
from colmlm_hf.knowledge.writer import writing

_ANSWERS = 20  # how many are looked through for one that is the subject's
_SAME_QUERY = 0.99


class Forgetting:
    def __init__(self, base: KnowledgeBaseReader, encoder: KeyEncoder, question: str | None) -> None:
        self.base, self.encoder, self.question = base, encoder, question
        self.values: list[str] = []
        self.note: str | None = None

    def _about_fact(self, question: str, subject: Name) -> Callable[[], Plan]:
        base, store = self.base, self.base._store
        facts = [fact for fact in self.encoder.search(question, _ANSWERS) if fact.score >= self.encoder.threshold()]
        with base._reading() as db:
            documents = [read_document(db, base._document(db, fact.document_id)) for fact in facts]
        names = [subject] if subject else names_in(question, documents)
        if len(names) > 1:  # in "When did Pellam hire Mira Oxley?" the subject is the one that less is said of
            names.sort(key=lambda name: len(documents_naming(store, name)) or float("inf"))
        if self.values and names:
            return partial(Plan.for_fact, store, names[0], self.values)
        if facts and not names:  # the copies are then the answers with the same value
            self.values = self.values or [facts[0].value]
            same = [fact for fact in facts if full_form(fact.value) in map(full_form, self.values)]
            return partial(Plan.for_fact, store, name_of(same[0].title) if same else (), self.values, same)
        for name in names:
            if meant := meaning(question, name, list(zip(facts, documents, strict=True))):
                if self._was_forgotten(question, meant.subject, meant.fact):
                    self.note = (
                        f"That seems to be forgotten already. To erase {meant.fact.value!r}, give it as --value."
                    )
                    return partial(Plan, (), set())
                self.values = meant.values
                return partial(Plan.for_fact, store, meant.subject, meant.values)
        cause = "The base answers that from another subject's fact" if facts else "The base has no answer to that"
        self.note = f"{cause}. To erase a value that it does not find, give --subject and --value."
        return partial(Plan, (), set())

    def _was_forgotten(self, question: str, subject: Name, fact: Record) -> bool:
        """Whether a gap's key is nearer than that fact's, which a second `forget` would then erase for no reason."""
        store = self.base._store
        if not Memory(Private.read(store.own, store.folder)).knows(subject):
            return False
        with_gaps = []
        for document in documents_naming(store, subject):
            reading, start, gaps = Reading(document.text, document.title, subject), -1, []
            while (start := document.text.find(GAP, start + 1)) >= 0:
                if subject in reading.owners(start, start + len(GAP)).who:
                    gaps.append(StoredFact(start, start + len(GAP)))
            with_gaps.append(replace(document, facts=gaps))
        if self.base.manifest.key_recipe.get("encoded"):  # a gap has no query, so any one might have been the answer
            return fact.score < _SAME_QUERY and any(document.facts for document in with_gaps)
        (query,) = self.encoder.queries([question])
        score = (self.base._surroundings([fact])[2] @ query).max(initial=-1)
        return any((keys @ query > score).any() for keys, _ in self.encoder.keys(with_gaps))

    def _has_value(self, text: str) -> bool:
        marks = {mark for value in self.values for mark in marks_of(value)}
        return bool(marks & probes_of(text) or value_places(text, marks.__contains__, []))

    def _ask_again(self, question: str, copies: Sequence[Record]) -> dict[str, Any]:
        lookup = lookup_record(self.encoder.search(question, 1), self.encoder.threshold())
        starts = (copy.sentence.partition(copy.text)[0].rstrip() for copy in copies)
        prompts = [f"{question}\nThe answer is", *[start for start in starts if start.count(" ") >= 3][:3]]
        guesses = self.encoder.recall(prompts) if self.values else []
        return {
            "answer": lookup.value,
            "lookups": [Record(lookup, used=lookup.hit)],
            "still_answered": lookup.hit and self._has_value(lookup.value),
            "known_to_model": any(map(self._has_value, guesses)),
        }

    def run(self, subject: str | None, values: Sequence[str], confirm: Callable[[Record], bool] | None) -> Record:
        name = name_of(check_text(subject, "The subject")) if subject is not None else ()
        if subject is not None and not name:
            raise CoLMLMError("The subject has no letters or digits. Give a name.")
        self.values = [check_value(value).strip() for value in ([values] if isinstance(values, str) else values)]
        if self.question is not None:
            make_plan = self._about_fact(self.question, name)
        elif not name:
            raise CoLMLMError("Give a question, or a person to erase as the subject.")
        elif self.values:
            make_plan = partial(Plan.for_fact, self.base._store, name, self.values)
        else:
            make_plan = partial(Plan.for_person, self.base._store, name)

        stamp, plan = self.base._stamp(), make_plan()
        preview = plan.preview()
        report = Record(
            question=self.question, subject=" ".join(plan.subject) or None, spellings=self.values, **preview
        )
        found = bool(preview.copies or preview.labels or preview.documents)
        confirmed = found and (confirm is None or bool(confirm(report)))
        deleted = self._erase(plan, stamp) if confirmed else 0
        if not found:
            self.note = self.note or "The base holds nothing of that."
        again: dict[str, Any] = {
            "answer": None,
            "lookups": [],
            "still_answered": found and not confirmed,
            "known_to_model": None,
        }
        if self.question is not None and confirmed == found:
            again = self._ask_again(self.question, preview.copies)
        hidden = confirmed and self.base.read_only
        return Record(report, confirmed=confirmed, deleted=deleted, hidden_only=hidden, **again, note=self.note)

    def _erase(self, plan: Plan, stamp: str) -> int:
        was_layered = self.base._store.layer
        with writing(self.base) as writer:
            if self.base._stamp() != stamp and writer.store.layer == was_layered:
                raise CoLMLMError("The base changed after the copies were found, so nothing was erased. Try again.")
            documents, lost = plan.carry_out(Memory(writer.private))
            self.encoder.renew(documents, writer.codec, required=False)
            writer.save_private()
            lost += writer.change(documents, [document.number or 0 for document in plan.whole_documents])
            try:
                compaction.drop_dead(writer)
                writer.sweep(strict=True)
            except (CoLMLMError, OSError) as error:
                raise CoLMLMError(
                    f"The text is erased, but its keys are still in the index files until `colmlm kb compact`: {error}"
                ) from error
            compaction.seal(writer)
        return lost
