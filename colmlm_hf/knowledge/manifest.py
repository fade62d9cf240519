"""`manifest.json`: what a base is and which model it belongs to, and the names of the other files in its folder."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

FORMAT_VERSION = 1
MANIFEST, STORE, SEGMENTS = "manifest.json", "facts.sqlite", "segments"
NEXT_MANIFEST = "manifest.next.json"  # the manifest of a store that is being switched in
TOKENIZER, ADAPTER = "tokenizer", "adapter"


@dataclass(frozen=True)
class Manifest:
    id: str  # also in the store. Rekeying and quantizing renew it
    method: str
    dimension: int
    key_recipe: dict[str, Any]
    key_space: str
    model: str | None  # a folder or Hub id; None if the base keeps its adapter, or the model was never saved
    model_revision: str | None
    starter: bool  # whether the adapter that it keeps was the bundled starter
    model_folder: str  # holds the tokenizer, and the adapter if there is one
    quantizer: str | None = None  # the file that decodes the keys of a quantized base
    imported: dict[str, Any] | None = None  # the layout of an index elsewhere that is searched too
    format_version: int = FORMAT_VERSION

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def read(cls, folder: Path, name: str = MANIFEST) -> "Manifest":
        if not (folder / name).is_file():
            raise CoLMLMError(
                f"There is no knowledge base at {folder}. Check the path, or make one with `colmlm index`."
            )
        manifest = read_versioned(folder / name, cls)
        inside(folder, manifest.model_folder)
        inside(folder, manifest.quantizer or STORE)
        return manifest


def read_versioned(path: Path, kind: Any) -> Any:
    """One of a base's JSON files, as the dataclass `kind`."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] <= FORMAT_VERSION:
            return kind(**fields)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise CoLMLMError(f"{path} cannot be read: {first_line(error)}. Restore it from a copy.") from None
    raise CoLMLMError(
        f"The base at {path.parent} has format {fields['format_version']}, and this code reads up to {FORMAT_VERSION}. "
        "Install the newest colmlm-hf and load the model through it."
    )


def inside(folder: Path, name: str) -> Path:
    """The file that a base names, which must not lead out of its folder."""
    if not re.fullmatch(r"\w[\w.-]*", str(name)):
        raise CoLMLMError(f"The base names the file {name!r}, which is not in {folder}. Restore it from a copy.")
    return folder / name
