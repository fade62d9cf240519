"""What a base remembers of erased things, as salted hashes, so that indexing does not bring them back."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial

from colmlm_hf.indexing.forgetting.copies import erased, fact_copies, is_titled_after, person_mentions
from colmlm_hf.indexing.forgetting.names import MAX_NAME_WORDS, Name, name_key
from colmlm_hf.indexing.forgetting.spellings import words_of
from colmlm_hf.knowledge.private import Private
from colmlm_hf.knowledge.rows import StoredDocument

logger = logging.getLogger(__name__)
_SALTED = b"salted:"


def all_text(document: StoredDocument) -> str:
    return "\n\n".join([document.id, document.title, str(document.metadata), document.text])


class Memory:
    def __init__(self, private: Private) -> None:
        self.private = private

    def remember_fact(self, subject: Name, marks: Iterable[str]) -> None:
        self.private.add("name", name_key(subject))
        for mark in marks:
            self.private.add("fact", name_key(subject), mark)

    def remember_person(self, name: Name) -> None:
        for key in (name_key(name), "".join(name)):
            self.private.add("name", key)
            self.private.add("person", key)

    def remember_document(self, source: bytes, document_id: str, source_hash: bytes, alone: bool) -> None:
        """By its place in its source, which for a file of one document is the file, and by its content."""
        self.private.add("document", source.hex(), document_id)
        self.private.add("content", self._salted(source_hash).hex())
        if alone:
            self.private.add("document", source.hex(), "")

    def was_deleted(self, source: bytes | None, document_id: str | None, source_hash: bytes) -> bool:
        if source is None or not self.private.marks:
            return False
        return self.private.has("document", source.hex(), document_id or "") or any(
            self.private.has("content", salted.hex()) for salted in self._all_salted(source_hash)
        )

    def knows(self, subject: Name) -> bool:
        return self.private.has("name", name_key(subject))

    def alias(self, document_id: str) -> str:
        """The id of a document whose own id had to be erased."""
        return f"erased-{self.private.hash('id', document_id)[:12]}"

    def aliases(self, document_id: str) -> list[str]:
        return [f"erased-{hashed[:12]}" for hashed in self.private.hashes("id", document_id)]

    def salt_source_hash(self, document: StoredDocument) -> None:
        """With the rest of the text at hand, the plain hash of a source would confirm a guess at what was erased."""
        document.source_hash = self._salted(document.source_hash)

    def _salted(self, plain: bytes) -> bytes:
        return plain if self.is_salted(plain) else _SALTED + bytes.fromhex(self.private.hash("source", plain.hex()))

    def _all_salted(self, plain: bytes) -> list[bytes]:
        return [_SALTED + bytes.fromhex(hashed) for hashed in self.private.hashes("source", plain.hex())]

    def is_salted(self, source_hash: bytes) -> bool:
        return source_hash.startswith(_SALTED)

    def same_source(self, stored: bytes, given: bytes) -> bool:
        return stored == given or (self.is_salted(stored) and stored in self._all_salted(given))

    def _subjects(self, document: StoredDocument) -> Iterator[Name]:
        words = [word.text for word in words_of(all_text(document))]
        runs = {tuple(words[first : first + n]) for first in range(len(words)) for n in range(1, MAX_NAME_WORDS + 1)}
        runs |= {(*run[1:], run[0]) for run in runs}  # "Oxley, Mira"
        return (run for run in sorted(runs) if self.knows(run))

    def hold_out(self, document: StoredDocument) -> StoredDocument | None:
        """The document without what was forgotten, which is the same object if it has none; None if all of it goes."""
        result = document
        for subject in self._subjects(document) if self.private.marks else ():
            key = name_key(subject)
            if not self.private.has("person", key):
                findings = fact_copies(result, subject, partial(self.private.has, "fact", key))
            elif is_titled_after(document, subject):
                return None
            else:
                findings = person_mentions(result, subject)
            if all_text(without := erased(result, findings, self.alias)) != all_text(result):
                result = without
        return result

    def sift(self, documents: list[StoredDocument]) -> None:
        """Hold out what was forgotten from stored documents, in place."""
        pairs = [(document, self.hold_out(document)) for document in documents]
        for document, held in pairs:
            if held is not document:
                logger.warning(f"Held out what was forgotten from {document.id!r}.")
                if held:
                    self.salt_source_hash(held)
        documents[:] = [held for _, held in pairs if held]
