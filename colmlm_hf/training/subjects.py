"""Keeping documents out of training. Those that share a title stay together, since they may share facts."""

import hashlib
import random

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError


def subject_of(document: Document) -> str:
    return document.title or document.id


def subject_number(subject: str) -> int:
    return int.from_bytes(hashlib.blake2b(subject.encode(), digest_size=8).digest(), signed=True)


def hold_out(documents: list[Document], count: int, seed: int) -> tuple[list[Document], list[Document]]:
    """(training, held out), where the second has `count` subjects."""
    subjects = sorted({subject_of(document) for document in documents})
    if count < 0:
        raise CoLMLMError(f"Cannot hold out {count} documents. Give 0 or more.")
    if count >= len(subjects):
        raise CoLMLMError(f"Cannot hold out {count} documents, since the corpus has only {len(subjects)}. Lower that.")
    held = set(random.Random(seed).sample(subjects, count))
    return (
        [document for document in documents if subject_of(document) not in held],
        [document for document in documents if subject_of(document) in held],
    )
