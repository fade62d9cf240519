"""Starting a base's folder, and loading the model that it records."""

import shutil
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.knowledge.manifest import ADAPTER, STORE, TOKENIZER, Manifest
from colmlm_hf.knowledge.store import transaction
from colmlm_hf.knowledge.writes import check_keys, create_tables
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
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise CoLMLMError("Prompt-learning adapters do not work with lookups. Use LoRA.")
    return model.get_base_model()


def _recipe(model: Any, name: str | None) -> KeyRecipe:
    own = KeyRecipe(**model.config.key_recipe)
    if name not in (None, own.name, "paper"):
        raise CoLMLMError(f"This model makes no {name!r} keys. Choose from: {', '.join(sorted({own.name, 'paper'}))}.")
    return own if name in (None, own.name) else KeyRecipe()


def create_base(folder: Path, model: Any, tokenizer: Any, key_recipe: str | None) -> None:
    config, recipe = model.config, _recipe(model, key_recipe)
    if tokenizer.get_added_vocab().get("<FACT>") != config.fact_token_id:
        raise CoLMLMError("The tokenizer's <FACT> is not the model's. Use the tokenizer that came with the model.")
    probes = check_keys(question_queries(model, tokenizer, recipe, PROBES))

    source, revision, adapter = None, None, None
    starter = is_adapter(STARTER) and adapters.read_settings(STARTER)["key_space"] == config.key_space
    if starter:
        adapter = STARTER
    elif origin := model._saved_at():
        if is_adapter(origin.source):
            adapter = Path(origin.source)
        else:
            source, revision, _ = origin

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save_pretrained(folder / TOKENIZER)
    if adapter:
        (folder / ADAPTER).mkdir()
        for name in adapters.FILES:
            if (adapter / name).exists():
                shutil.copyfile(adapter / name, folder / ADAPTER / name)
    with transaction(folder / STORE, "create") as db:
        create_tables(db, PROBES, probes)
    # Last, so that a folder with a manifest is whole.
    Manifest(
        uuid.uuid4().hex, config.method, probes.shape[1], asdict(recipe), config.key_space, source, revision, starter
    ).write(folder)


def load_own_model(folder: Path, manifest: Manifest, **options: Any) -> tuple[Any, Any]:
    if (folder / ADAPTER).is_dir():
        return load_model(folder / ADAPTER, **options)
    remedy = "Name it with --model, or with KnowledgeBase.from_pretrained(..., model=model)."
    if manifest.model is None:
        raise CoLMLMError(f"The model that made the base at {folder} had not been saved then. {remedy}")
    if not is_hub_id(manifest.model) and not Path(manifest.model).exists():
        raise CoLMLMError(f"The model that made the base at {folder} is no longer at {manifest.model}. {remedy}")
    return load_model(manifest.model, manifest.model_revision, convert=True, **options)
