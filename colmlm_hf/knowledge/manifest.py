"""`manifest.json`: what a base is and which model it belongs to. Written once, when the base is created."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

FORMAT_VERSION = 1
MANIFEST, STORE, TOKENIZER, ADAPTER = "manifest.json", "facts.sqlite", "tokenizer", "adapter"


@dataclass(frozen=True)
class Manifest:
    id: str
    method: str
    dimension: int
    key_recipe: dict[str, Any]
    key_space: str
    model: str | None  # a folder or Hub id; None if the base keeps its adapter, or the model was never saved
    model_revision: str | None
    starter: bool  # whether the adapter that it keeps was the bundled starter
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise CoLMLMError(
                f"There is no knowledge base at {folder}. Check the path, or make one with `colmlm index`."
            )
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] <= FORMAT_VERSION:
                return cls(**fields)
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise CoLMLMError(
                f"{path} is not a base's manifest: {first_line(error)}. Restore it from a copy."
            ) from None
        raise CoLMLMError(
            f"The base at {folder} has format {fields['format_version']}, and this code reads up to {FORMAT_VERSION}. "
            "Install the newest colmlm-hf and load the model through it."
        )
