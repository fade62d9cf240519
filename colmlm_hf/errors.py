"""The error for bad input, and the way from remote code to the installed package."""

import importlib
from types import ModuleType


class CoLMLMError(ValueError):
    """Bad input. The message names the cause and the remedy, and the command prints it with no traceback."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def from_package(module: str, purpose: str) -> ModuleType:
    """Import a part of the package that is not saved with a model's remote code."""
    try:
        importlib.import_module("colmlm_hf")
    except ImportError:
        raise CoLMLMError(f"{purpose} needs more than the model's remote code. Install colmlm-hf.") from None
    return importlib.import_module(f"colmlm_hf.{module}")
