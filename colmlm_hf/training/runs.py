"""What every training run does first: read its recipe and flags, and fit them to this machine."""

import difflib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import yaml
from trl import TrlParser

from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.indexing.readers import read_text
from colmlm_hf.modeling.devices import choose_dtype
from colmlm_hf.resources import find_preset

logger = logging.getLogger(__name__)

Recipe = dict[str, Any]


def notice(message: str) -> None:
    """Said once, however many processes there are."""
    if not int(os.environ.get("RANK", 0)):
        logger.warning(message)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _read_recipe(name: str, actions: dict[str, Any]) -> Recipe:
    path = find_preset("training/recipes", name, ".yaml")
    try:
        recipe = yaml.safe_load(text := read_text(path))
    except yaml.YAMLError as error:
        raise CoLMLMError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(recipe, dict):
        raise CoLMLMError(f"{path} has no settings. Write lines such as `max_steps: 100`.")
    keys = [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise CoLMLMError(f"{path} sets {twice[0]} twice. Keep one.")
    for key, value in recipe.items():
        if key not in actions:
            close = difflib.get_close_matches(str(key), actions, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "--help lists them."
            raise CoLMLMError(f"{path}: there is no setting {key!r}. {remedy}")
        try:
            recipe[key] = _as_flag_would_give(value, actions[key])
        except Exception as error:  # argparse's converters raise several kinds
            raise CoLMLMError(f"{path}: {key} cannot be {value!r} ({first_line(error)}). See --help.") from None
    return recipe


def _as_flag_would_give(value: Any, action: Any) -> Any:
    """argparse checks flags, and takes defaults on trust."""
    if value is None and action.default is not None:
        raise ValueError("it needs a value")
    if value is None or (isinstance(value, dict | list) and action.type in (str, None) and action.nargs != "+"):
        return value
    if action.nargs == "+":
        return [action.type(str(item)) for item in (value if isinstance(value, list) else [value])]
    value = (action.type or str)("no" if value is False else str(value))  # YAML reads a bare `no` as false
    if action.choices and value not in action.choices:
        raise ValueError(f"choose from {', '.join(map(str, action.choices))}")
    return value


def _fit_hardware(recipe: Recipe, flags: Recipe) -> None:
    """A recipe's bf16 and torch_compile hold where they are faster. A flag holds anywhere."""
    on_cpu = {**recipe, **flags}.get("use_cpu") or not torch.accelerator.is_available()
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator() or torch.device("cpu")
    recipe["use_cpu"] = bool(on_cpu)  # without which CPU ranks would each train alone
    fast = {"bf16": choose_dtype("auto", device) == torch.bfloat16, "torch_compile": device.type == "cuda"}
    for name in fast:
        if recipe.get(name) and name not in flags and not fast[name]:
            recipe[name] = False
            notice(f"The recipe's {name} is off, since it gains nothing on this {device.type}. --{name} turns it on.")
    if flags.get("fp16"):
        recipe["bf16"] = False


def parse_settings(
    kinds: tuple[type, type], argv: Sequence[str] | None, reconcile: Callable[[Recipe, Recipe], None] | None = None
) -> tuple[Any, Any]:
    """A run's own arguments and its Trainer's, from flags over a recipe, which is `--config` or the first argument.

    `reconcile(recipe, flags)` may change those of the recipe's values that a flag has made pointless.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    argv = ["--config", *argv] if argv and not argv[0].startswith("-") else argv
    parser = _Parser(kinds, allow_abbrev=False, usage="%(prog)s [RECIPE] [--SETTING VALUE ...]")
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest != "help"}
    parser.add_argument("--config", metavar="RECIPE", help="A YAML file of these settings, or a shipped one's name.")
    try:
        # argparse sets no default for an attribute that the class has, so the instance gets the flags alone.
        unset = type("Namespace", (), dict.fromkeys(actions, ...))()
        flags = vars(parser.parse_args(argv, unset))
        name = flags.pop("config")
        recipe = _read_recipe(name, actions) if name is not None else {}
        if unused := sorted({"do_train", "do_eval", "do_predict"} & {*recipe, *flags}):
            raise CoLMLMError(
                f"{unused[0]} has no effect: a run trains, and evaluates if it has held-out data. Drop it."
            )
        if flags.get("lr_scheduler_type", recipe.get("lr_scheduler_type")) != recipe.get("lr_scheduler_type"):
            recipe.pop("lr_scheduler_kwargs", None)  # those of another schedule
        _fit_hardware(recipe, flags)
        if reconcile:
            reconcile(recipe, flags)
        run, args = parser.parse_dict({**recipe, **flags})
    except CoLMLMError:
        raise
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise CoLMLMError(f"Cannot use these settings: {first_line(error)}. See --help.") from error
    if not run.dataset:
        raise CoLMLMError("No corpus is named. Give --dataset, or a recipe with --config.")
    return run, args


def cores_per_process() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
