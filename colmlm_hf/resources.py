"""Where the files that ship with the package are, and where it keeps its own."""

import os
from pathlib import Path

from colmlm_hf.errors import CoLMLMError

_PACKAGE = Path(__file__).parent
STARTER = _PACKAGE / "starter" / "adapter"
DEMO_DOCUMENTS = _PACKAGE / "starter" / "demo_documents.jsonl"
METRICS = ("exact_match", "perplexity", "simpleqa", "factscore", "tofu")  # the modules in metrics/

# Presets stand at the top of the repository, where people edit them; the wheel has a copy inside the package.
_PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent


def home() -> Path:
    return Path(os.environ.get("COLMLM_HOME") or "~/.local/share/colmlm").expanduser().absolute()


def shipped(path: str) -> Path:
    return _PRESETS / path


def find_preset(folder: str, name: str, suffix: str) -> Path:
    """The file `name` if there is one, else the shipped preset of that name in any letter case."""
    if Path(name).is_file():
        return Path(name)
    presets = {path.stem.lower(): path for path in sorted(shipped(folder).glob(f"*{suffix}"))}
    if name.lower() not in presets:
        raise CoLMLMError(
            f"{name!r} is neither a file nor a preset. Give a {suffix} file or one of: {', '.join(presets)}."
        )
    return presets[name.lower()]
