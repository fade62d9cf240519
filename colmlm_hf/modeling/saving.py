"""What the model adds to `from_pretrained` and `save_pretrained`."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from colmlm_hf.errors import CoLMLMError, from_package
from colmlm_hf.hub.download import explain_failure, hub_options, is_hub_id, pin
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.remote_code import AUTO_MAP, write_remote_code

ADAPTER_SETTINGS = "colmlm_adapter.json"
GGUF, GGUF_PARTS = "model.gguf", "lookups.safetensors"
_FROM_AUTO = ("_from_auto", "adapter_kwargs", "config", "name_or_path", "trust_remote_code")


class Origin(NamedTuple):
    """Where a model can be loaded from again, for as long as its key space is still this one."""

    source: str
    revision: str | None
    key_space: str


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / ADAPTER_SETTINGS).is_file()


def is_gguf(folder: str | Path) -> bool:
    return all((Path(folder) / name).is_file() for name in (GGUF, GGUF_PARTS))


def saved_model_type(source: str | Path, **where: Any) -> str:
    with explain_failure("model", source):
        config, _ = PreTrainedConfig.get_config_dict(source, **where)
        if "model_type" not in config:
            raise CoLMLMError(f"{source} is not a model: it has no config.json of one. Check the name.")
    return config["model_type"]


class CoLMLMPreTrainedModel(PreTrainedModel):
    config_class = CoLMLMConfig
    _origin: Origin | None = None
    _backbone: Origin | None = None  # under an adapter that is being trained
    _tokenizer: Any = None

    def _remember_origin(self, source: str | Path, **options: Any) -> None:
        if not options.get("subfolder"):
            self._origin = Origin(
                *pin(source, options.get("revision"), options.get("cache_dir")), self.config.key_space
            )

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing, since `save_pretrained` always writes the remote code and its `auto_map`."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **options: Any) -> Any:
        """Open a Co-LMLM, an adapter folder, or a plain checkpoint that already has the three control tokens."""
        source, where = pretrained_model_name_or_path, hub_options(options)
        if is_gguf(source):
            raise CoLMLMError(f"{source} is for llama.cpp, and only generates and answers. Open it with load_gguf.")
        if is_adapter(source):
            given = {name: value for name, value in options.items() if value and name not in _FROM_AUTO}
            if unusable := sorted(given.keys() - {"dtype"}):
                raise CoLMLMError(f"An adapter is loaded with `dtype` alone, not {unusable}. Export it first.")
            return from_package("modeling.loading", "An adapter").load_model(source, **given)[0]
        if saved_model_type(source, **where) != cls.config_class.model_type:
            return from_package("modeling.conversion", "A plain checkpoint").from_trained_backbone(source, **options)[0]
        loaded = super().from_pretrained(source, *args, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        model._remember_origin(source, **options)
        model._tokenizer_source = source, {name: value for name, value in where.items() if name != "token"}
        return loaded

    def save_pretrained(self, save_directory: str | Path, *args: Any, tokenizer: Any = None, **options: Any) -> None:
        """Write safetensors, the remote code, and `tokenizer`: by default the one that the model came with."""
        folder = Path(save_directory)
        if folder.is_file():
            raise CoLMLMError(f"{folder} is a file. Give a folder to save the model in.")
        if options.get("push_to_hub"):
            raise CoLMLMError("save_pretrained(push_to_hub=True) would upload the weights alone. Call push_to_hub.")
        self.config.auto_map = dict(AUTO_MAP)
        super().save_pretrained(folder, *args, **options)
        if options.get("is_main_process", True):
            write_remote_code(folder)
            for weights in folder.glob("*.safetensors"):  # which their library leaves readable by the owner alone
                shutil.copymode(folder / "config.json", weights)
            tokenizer = self._own_tokenizer() if tokenizer is None else tokenizer
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
        # The first place stays on record while it lasts: later copies are often temporary.
        if not self._saved_at():
            self._remember_origin(folder)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Publish the weights, tokenizer, remote code, a card and a notebook as one commit. See docs/hub.md.

        Args:
            index, question: The Hub id of a base of this model, and a question for it, for the card's example.
            tokenizer: By default the one that the model came with.
            private, revision, token, commit_message, license, dry_run: As for every `push_to_hub` of this package.
        """
        return from_package("modeling.publishing", "Publishing a model").push_model(self, repo_id, **options)

    def _saved_at(self) -> Origin | None:
        """Where these very weights can be loaded from, if anywhere."""
        origin = self._origin
        if origin and origin.key_space == self.config.key_space:
            return origin if is_hub_id(origin.source) or Path(origin.source).exists() else None
        return None

    def _own_tokenizer(self) -> Any:
        if self._tokenizer is None and hasattr(self, "_tokenizer_source"):
            source, where = self._tokenizer_source
            try:
                self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **where)
            except (OSError, ValueError):
                return None  # it was saved without one
        return self._tokenizer
