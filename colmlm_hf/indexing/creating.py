"""Starting a base's folder, and loading the model that it records."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.knowledge import copying
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.files import flush
from colmlm_hf.knowledge.manifest import ADAPTER, TOKENIZER, Manifest
from colmlm_hf.knowledge.schema import NOTHING, Inherited
from colmlm_hf.knowledge.writer import Writer
from colmlm_hf.modeling import adapters
from colmlm_hf.modeling.key_space import PROBES
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.modeling.saving import is_adapter
from colmlm_hf.modeling.states import question_queries
from colmlm_hf.resources import STARTER


def check_model(model: Any) -> Any:
    """The Co-LMLM itself, out of its PEFT wrapper if it has one."""
    if not hasattr(getattr(model, "config", None), "control_ids"):
        raise CoLMLMError(
            f"A {type(model).__name__} is not a Co-LMLM. Load one, or convert it with CoLMLMForCausalLM.from_backbone."
        )
    if getattr(model, "serves_only", False):
        raise CoLMLMError("A GGUF model cannot make keys. Give the model that it was exported from.")
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise CoLMLMError("Prompt-learning adapters do not work with lookups. Use LoRA.")
    return model.get_base_model()


def recipes_of(model: Any) -> set[str]:
    own = KeyRecipe(**model.config.key_recipe)
    return {own.name} if own.projection else {own.name, "paper"}


def recipe_for(model: Any, name: str | None) -> KeyRecipe:
    """Asker's and Rel-LMLM's own keys are the paper's."""
    own, names = KeyRecipe(**model.config.key_recipe), recipes_of(model)
    if name not in (None, *names):
        raise CoLMLMError(f"This model makes no {name!r} keys. Choose from: {', '.join(sorted(names))}.")
    return own if name in (None, own.name) or own.encoded else KeyRecipe()


def start_base(
    folder: Path,
    model: Any,
    tokenizer: Any,
    key_recipe: str | None,
    inherited: Inherited = NOTHING,
    job: Sequence[object] = (),
) -> Writer:
    """The draft of an empty base for `model`."""
    config, recipe = model.config, recipe_for(model, key_recipe)
    if config.method == "standard":
        raise CoLMLMError("This is a Standard baseline, which has not learnt to look facts up. Give a Co-LMLM.")
    if tokenizer.get_added_vocab().get("<FACT>") != config.fact_token_id:
        raise CoLMLMError("The tokenizer's <FACT> is not the model's. Use the tokenizer that came with the model.")
    keys = question_queries(model, tokenizer, recipe, PROBES)
    probes = list(zip(PROBES, Codec(keys.shape[1]).encode(keys), strict=True))

    source, revision, adapter = None, None, None
    starter = is_adapter(STARTER) and adapters.read_settings(STARTER)["key_space"] == config.key_space
    if starter:
        adapter = STARTER
    elif origin := model._saved_at():
        if is_adapter(origin.source):
            adapter = Path(origin.source)
        else:
            source, revision, _ = origin

    base_id, folder = uuid.uuid4().hex, copying.reserve(folder, job)
    own = folder / f"model-{base_id[:8]}"
    tokenizer.save_pretrained(own / TOKENIZER)
    if adapter:
        (own / ADAPTER).mkdir()
        for name in adapters.FILES:
            if (adapter / name).exists():
                shutil.copyfile(adapter / name, own / ADAPTER / name)
    flush(*own.rglob("*"), own)
    fields = config.method, keys.shape[1], asdict(recipe), config.key_space, source, revision, starter
    return copying.start(folder, Manifest(base_id, *fields, own.name), probes, inherited)


def load_own_model(folder: Path, manifest: Manifest, **options: Any) -> tuple[Any, Any]:
    if (adapter := folder / manifest.model_folder / ADAPTER).is_dir():
        return load_model(adapter, **options)
    remedy = "Name it with --model, or with KnowledgeBase.from_pretrained(..., model=model)."
    if manifest.model is None:
        raise CoLMLMError(f"The model that made the base at {folder} had not been saved then. {remedy}")
    if not is_hub_id(manifest.model) and not Path(manifest.model).exists():
        raise CoLMLMError(f"The model that made the base at {folder} is no longer at {manifest.model}. {remedy}")
    return load_model(manifest.model, manifest.model_revision, convert=True, **options)
