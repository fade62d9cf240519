"""`private.json`: salted hashes of what was forgotten. Whoever has it can test guesses, so it is never published."""

import hashlib
import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from colmlm_hf.knowledge.files import write_whole
from colmlm_hf.knowledge.manifest import FORMAT_VERSION, read_versioned

PRIVATE = "private.json"


def _hash(salt: str, words: tuple[str, ...]) -> str:
    text = "\0".join(words).encode(errors="surrogatepass")
    return hashlib.blake2b(text, key=salt.encode(), digest_size=16).hexdigest()


@dataclass
class Private:
    """A set of marks, each a kind and some words. A base merged from others has the salt of each."""

    salts: list[str] = field(default_factory=list)
    marks: set[str] = field(default_factory=set)
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, *folders: Path) -> "Private":
        found = [read_versioned(folder / PRIVATE, cls) for folder in folders if (folder / PRIVATE).exists()]
        salts = list(dict.fromkeys(salt for one in found for salt in one.salts))
        return cls(salts, {mark for one in found for mark in one.marks})

    def write(self, folder: Path) -> None:
        if self.salts:
            fields = {"format_version": self.format_version, "salts": self.salts, "marks": sorted(self.marks)}
            write_whole(folder / PRIVATE, json.dumps(fields), 0o600)

    def hashes(self, *words: str) -> list[str]:
        return [_hash(salt, words) for salt in self.salts]

    def hash(self, *words: str) -> str:
        self.salts = self.salts or [secrets.token_hex(16)]
        return _hash(self.salts[0], words)

    def has(self, *words: str) -> bool:
        return not self.marks.isdisjoint(self.hashes(*words))

    def add(self, *words: str) -> None:
        self.marks.add(self.hash(*words))

    def discard(self, *words: str) -> None:
        self.marks.difference_update(self.hashes(*words))
