"""An annotator as a Hub repository."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.hub.upload import MARKERS, PushOptions, Repo, Upload

_TASKS = {
    "span annotator": "token-classification",
    "question generator": "text-generation",
    "triple annotator": "text-generation",
}
_OF_THE_RUN = ("trainer_state.json", "eval_results.json")


def push_annotator(
    kind: str, folder: Path, patterns: Sequence[str], provenance: dict[str, Any], repo_id: str, options: PushOptions
) -> Upload:
    files = {path.name: path for pattern in patterns for path in folder.glob(pattern) if path.name not in _OF_THE_RUN}
    library = "transformers"
    if adapter := files.get("adapter_config.json"):
        library, backbone = "peft", json.loads(adapter.read_bytes())["base_model_name_or_path"]
        if not is_hub_id(backbone):
            raise CoLMLMError(
                f"This {kind} is an adapter over {backbone}, which others cannot download. "
                "Train it over a model on the Hub, or with --lora_r 0."
            )
        provenance = {**provenance, "base_model": backbone}
    repo = Repo(kind, repo_id, options)
    if (held := repo.read(MARKERS["annotator"])) and kind.encode() not in held:
        raise CoLMLMError(f"{repo.id} holds another kind of annotator. Give the {kind} a repository of its own.")
    metadata = {"library_name": library, "pipeline_tag": _TASKS[kind]}
    return repo.commit({**files, **card(repo, metadata, provenance)}, ["*.safetensors*", "*config.json"])
