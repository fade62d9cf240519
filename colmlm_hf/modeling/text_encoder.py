"""The frozen sentence-transformers model of the methods that have one. A checkpoint only names it."""

import importlib
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure

TRUSTED = "COLMLM_TRUSTED_ENCODER"  # not in the config, or a downloaded model could have any code run
_TEXTS_KEPT = 20_000


class TextEncoder:
    """`dimension` truncates the embeddings, and `task` chooses the adapter of an encoder that has several."""

    def __init__(self, name: str, revision: str | None, dimension: int | None, task: str | None, device: str) -> None:
        try:
            library = importlib.import_module("sentence_transformers")
        except ImportError:
            raise CoLMLMError("This method needs a text encoder. Run `pip install sentence-transformers`.") from None
        self._options, self._known = {"task": task} if task else {}, dict[str, Tensor]()
        with explain_failure("text encoder", name), torch.inference_mode(False), torch.random.fork_rng([]):
            try:
                self.model = library.SentenceTransformer(
                    name,
                    device=device,
                    revision=revision,
                    truncate_dim=dimension,
                    trust_remote_code=os.environ.get(TRUSTED) == name,
                    model_kwargs={"use_safetensors": True},
                    processor_kwargs={"split_special_tokens": True},
                )
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                raise CoLMLMError(
                    f"The text encoder {name} runs code of its own. If you trust that, set {TRUSTED}={name}."
                ) from None
            self.dimension = len(self(["a"])[0])

    @staticmethod
    def of(config: Any, device: torch.device) -> "TextEncoder":
        return _loaded(*(config.frozen_encoder[key] for key in ("name", "revision", "dimension", "task")), str(device))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, dimension] in fp32, on the CPU."""
        if not texts:
            return torch.zeros(0, self.dimension)
        with torch.autocast(self.model.device.type, enabled=False):
            vectors = self.model.encode(list(texts), show_progress_bar=False, **self._options)
        return torch.nn.functional.normalize(torch.tensor(vectors, dtype=torch.float32), dim=-1)

    def recalled(self, texts: Sequence[str]) -> Tensor:
        """For texts that come up again and again, as values do."""
        known = self._known = self._known if len(self._known) < _TEXTS_KEPT else {}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        known.update(zip(new, self(new), strict=True))
        return torch.stack([known[text] for text in texts]) if texts else self(texts)


_loaded = lru_cache(maxsize=2)(TextEncoder)
