"""Everything that one `forget` is going to erase, over the whole base."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.indexing.forgetting import copies
from colmlm_hf.indexing.forgetting.memory import Memory, all_text
from colmlm_hf.indexing.forgetting.names import Name
from colmlm_hf.indexing.forgetting.spellings import fold, marks_of, written_form
from colmlm_hf.indexing.rewriting import Change, merged
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument, all_texts, read_document
from colmlm_hf.knowledge.store import Store


def documents_naming(store: Store, name: Name) -> list[StoredDocument]:
    """Those that may name the subject. This reads all stored text, since an index of words would keep erased ones."""
    words = {word for word in (name[0], name[-1]) if len(word) > 2 and not word.isdigit()} or {""}
    numbers = []
    for number, text in all_texts(store):
        folded = text.lower() if text.isascii() else fold.__wrapped__(text)
        numbers += [number] * any(word in folded for word in words)
    with store.reading() as db:
        return [read_document(db, number) for number in numbers]


def _shown(document: StoredDocument, places: Iterable[Change]) -> Iterator[Record]:
    sentences, text = Sentences(document.text), document.text
    for start, end, _, _ in places:
        sentence = text[slice(*sentences.around(start, end))]
        yield Record(document_id=document.id, start=start, end=end, text=text[start:end], sentence=sentence)


@dataclass
class Plan:
    subject: Name
    marks: set[str] | None  # of the value; None for all that concerns the subject
    found: list[tuple[StoredDocument, copies.Findings]] = field(default_factory=list)
    whole_documents: list[StoredDocument] = field(default_factory=list)

    @classmethod
    def for_fact(cls, store: Store, subject: Name, values: Sequence[str], also: Sequence[Record] = ()) -> "Plan":
        """`also` are facts to erase whomever they are said of."""
        plan = cls(subject, marks := {mark for value in values for mark in marks_of(value)})
        documents = {document.number: document for document in documents_naming(store, subject)} if subject else {}
        with store.reading() as db:
            for fact in also:
                for (number,) in db.execute("SELECT document FROM facts WHERE id = ?", (fact.fact_id,)).fetchall():
                    documents.setdefault(number, read_document(db, number))
        # A copy found under a short form may give the long one, which finds more: "MT", "Montana", "Mont."
        for _ in range(2):
            plan.found = []
            for document in documents.values():
                found = copies.fact_copies(document, subject, marks.__contains__) if subject else copies.NOTHING
                extra = [Change(one.start, one.end) for one in document.facts if any(one.id == f.fact_id for f in also)]
                plan.found.append((document, found._replace(cuts=merged([*found.cuts, *extra]))))
            spellings = [document.text[cut.start : cut.end] for document, found in plan.found for cut in found.cuts]
            shorts = {f"short {written_form(value)}" for value in values if not any(map(str.isdigit, value))}
            longer = [one for one in spellings if shorts & marks_of(one)]
            longer = [one for one in longer if subject[-1:] != tuple(fold(one).split()[-1:])]
            if marks.issuperset(more := {mark for one in longer for mark in marks_of(one)}):
                break
            marks |= more
        return plan

    @classmethod
    def for_person(cls, store: Store, name: Name) -> "Plan":
        plan = cls(name, None)
        for document in documents_naming(store, name):
            if copies.is_titled_after(document, name):
                plan.whole_documents.append(document)
            else:
                plan.found.append((document, copies.person_mentions(document, name)))
        return plan

    def _rewrites(self, memory: Memory | None) -> Iterator[tuple[StoredDocument, StoredDocument]]:
        for document, findings in self.found:
            result = copies.erased(document, findings, memory.alias if memory else lambda _: "")
            if all_text(result) != all_text(document):
                yield document, result

    def preview(self) -> Record:
        pairs = list(self._rewrites(None))
        return Record(
            copies=[copy for document, found in self.found for copy in _shown(document, found.cuts)],
            labels=[
                old.id for old, new in pairs if (old.id, old.title, old.metadata) != (new.id, new.title, new.metadata)
            ],
            documents=[document.id for document in self.whole_documents],
            spared=[copy for document, found in self.found for copy in _shown(document, found.spared)],
        )

    def carry_out(self, memory: Memory) -> tuple[list[StoredDocument], int]:
        """Remember what goes. Returns the documents to store again, and how many facts they lose."""
        if self.marks is None:
            memory.remember_person(self.subject)
        elif self.subject:
            memory.remember_fact(self.subject, self.marks)
        documents, lost = [], 0
        for old, new in self._rewrites(memory):
            # What the hashes alone would not keep out is kept out as an edit.
            held = memory.hold_out(old)
            new.changed |= held is None or held.text != new.text
            memory.salt_source_hash(new)
            documents.append(new)
            lost += len(old.facts) - len(new.facts)
        return documents, lost
