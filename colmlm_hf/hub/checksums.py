"""The SHA-256 of a file, as the Hub, a base's segments and the annotators record it."""

import hashlib
from pathlib import Path


def checksum(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
