"""A model as a Hub repository: weights, tokenizer, remote code, card and notebook."""

import json
import tempfile
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.hub.upload import Files, PushOptions, Repo, Upload
from colmlm_hf.modeling.saving import Origin
from colmlm_hf.modeling.versions import SUPPORTED
from colmlm_hf.resources import shipped

EXAMPLE_QUESTION = "Who designed the Brennick Viaduct?"
# Remote code is flat, and named after its packages.
_CODE = (
    "errors.py",
    "resources.py",
    *(f"{part}_*.py" for part in ("corpus", "generation", "hub", "knowledge", "modeling")),
)
_REPLACED = (*_CODE, "model*.safetensors*", "adapter_*", "*.whl", "notebook.ipynb")


def _notebook(**values: Any) -> bytes:
    notebook = json.loads(shipped("hub_cards/notebook.ipynb").read_bytes())
    settings = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    names = [line.partition(" = ")[0] for line in settings["source"]]
    settings["source"] = [
        f"{name} = {values[name]!r}\n" if values.get(name) else line
        for name, line in zip(names, settings["source"], strict=True)
    ]
    return json.dumps(notebook, indent=1).encode()


def push_model(
    model: Any,
    repo_id: str,
    tokenizer: Any = None,
    index: str | None = None,
    question: str | None = None,
    wheel: Path | None = None,
    **options: Any,
) -> Upload:
    """`wheel` is the package's, which is published beside the model for the notebook to install."""
    repo, config = Repo("model", repo_id, PushOptions.of(options)), model.config
    if (tokenizer := model._own_tokenizer() if tokenizer is None else tokenizer) is None:
        raise CoLMLMError("This model came without a tokenizer. Give push_to_hub one as `tokenizer`.")
    if any("lora_" in name or "token_adapter" in name for name, _ in model.named_parameters()):
        raise CoLMLMError(
            "This model has an unmerged adapter. Push it through its trainer, or after merge_and_unload()."
        )
    if question and not index:
        raise CoLMLMError("The card's question is asked of an index. Name one too.")
    if index and config.method == "standard":
        raise CoLMLMError("A Standard baseline searches no index. Leave it out.")
    encoder = config.frozen_encoder and config.frozen_encoder["name"]
    if encoder and not is_hub_id(encoder):
        raise CoLMLMError(
            f"This model's text encoder is in {encoder}, which others cannot download. Publish it, and give its Hub id "
            "as frozen_encoder's name in config.json, or for an adapter in colmlm_adapter.json."
        )
    if index:
        Repo.check_name(index)
    question = question or EXAMPLE_QUESTION
    files: Files = card(
        repo,
        {"library_name": "transformers", "pipeline_tag": "text-generation"},
        config.provenance or {},
        method=config.method,
        encoder=encoder,
        parameters=f"{model.num_parameters():,}",
        key_space=config.key_space,
        threshold=config.retrieval_threshold,
        transformers=SUPPORTED,
        index=index,
        question=question,
    )
    if config.method != "standard":
        package = wheel and repo.file_url(wheel.name)
        settings = {"MODEL": repo.id, "REVISION": repo.options.revision, "INDEX": index, "QUESTION": question}
        files = {
            **files,
            "notebook.ipynb": _notebook(**settings, PACKAGE=package),
            **({wheel.name: wheel} if wheel else {}),
        }
    origin = model._origin
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder, tokenizer=tokenizer)
        finally:
            model._origin = origin
        saved = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
        upload = repo.commit({**saved, **files}, [one for one in _REPLACED if wheel or one != "*.whl"])
    if upload.commit and not model._saved_at():  # so that a base made from now on can name its model
        model._origin = Origin(repo.id, upload.commit, config.key_space)
    return upload
