"""Writing the modules that the model reaches as flat sibling files, the only form that transformers loads."""

import re
from pathlib import Path

AUTO_MAP = {
    "AutoConfig": "modeling_config.CoLMLMConfig",
    "AutoModelForCausalLM": "modeling_model.CoLMLMForCausalLM",
}

# An import from the package, or, where this file is itself running as remote code, from a sibling.
_IMPORT = re.compile(r"^(\s*from )(?:colmlm_hf)?\.([\w.]+)( import )", re.MULTILINE)


def _source(module: str) -> str:
    here = Path(__file__)
    if here.stem == "remote_code":
        return here.parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    return here.with_name(f"{_flat(module)}.py").read_text(encoding="utf-8")


def _flat(module: str) -> str:
    return module.replace(".", "_")


def write_remote_code(folder: Path) -> None:
    waiting, written = ["modeling.model"], set()
    while waiting:
        module = waiting.pop()
        if _flat(module) not in written:
            written.add(_flat(module))
            source = _source(module)
            waiting += [match[2] for match in _IMPORT.finditer(source)]
            source = _IMPORT.sub(lambda match: f"{match[1]}.{_flat(match[2])}{match[3]}", source)
            (folder / f"{_flat(module)}.py").write_text(source, encoding="utf-8")
