"""`SpanAnnotator`: finds the spans of facts with a token classifier."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.annotation.annotator import Outcome
from colmlm_hf.annotation.checkpoints import ModelAnnotator
from colmlm_hf.annotation.tagging import LABELS, Tagged
from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.errors import CoLMLMError

_PAPER_LENGTH = 4096


def open_tagger(source: str, backbone: bool = False, **options: Any) -> Any:
    """A `backbone` gets a new classifier for our labels."""
    from transformers import AutoModelForTokenClassification
    from transformers.utils import logging

    if backbone:
        options |= {"id2label": dict(enumerate(LABELS)), "ignore_mismatched_sizes": True}
        options["label2id"] = {label: index for index, label in enumerate(LABELS)}
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # or it lists the classifier as missing
    try:
        model, report = AutoModelForTokenClassification.from_pretrained(source, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(level)
    names = sorted(model.config.id2label.values())
    if (report["missing_keys"] and not backbone) or {name[:1].upper() for name in names} != set(LABELS):
        raise CoLMLMError(
            f"{source} is no span annotator: it needs a trained classifier for O, B and I, and has {names[:5]}. "
            "Train one with training/train_span_annotator.py."
        )
    return model


class SpanAnnotator(ModelAnnotator):
    """Finds fact spans. As a batched `datasets` map function, it gives the column `facts`.

    Args:
        model: "starter", or a folder or Hub id with a BIO token classifier or an adapter for one.
        device, dtype: "auto" takes a GPU if there is one, and bfloat16 where the hardware has it.
    """

    kind = "span annotator"

    def __init__(
        self, model: str | Path = "starter", *, revision: str | None = None, device: str = "auto", dtype: str = "auto"
    ) -> None:
        super().__init__(model, revision, device, dtype)

    def _open(self, source: str, **options: Any) -> Any:
        return open_tagger(source, **options)

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        return [
            Outcome(replace(document, facts=tuple(Fact(*span) for span in spans)))
            for document, spans in zip(documents, self._find(documents, rank), strict=True)
        ]

    def _find(
        self, documents: Sequence[Document], rank: int | None = None, lean: float = 0.0
    ) -> list[list[tuple[int, int]]]:
        """A positive `lean` gives more spans than agree best with the labels."""
        if not any(document.text.strip() for document in documents):
            return [[] for _ in documents]
        model, tokenizer = self._parts(rank)
        length = self.settings.get("max_length") or min(_PAPER_LENGTH, model.config.max_position_embeddings)
        tagged = [Tagged(tokenizer, document, length) for document in documents]
        scores = iter(_score(model, [window.ids for one in tagged for window in one.windows]))
        return [one.spans([next(scores) for _ in one.windows], self.settings.get("bias", 0) + lean) for one in tagged]


def _score(model: Any, windows: list[list[int]]) -> list[np.ndarray]:
    """For each window, its log-probabilities [ids, LABELS]. Labels are known by their first letter."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from colmlm_hf.modeling.states import batches

    letters = {int(index): name[:1].upper() for index, name in model.config.id2label.items()}
    columns = [[index for index, letter in letters.items() if letter == label] for label in LABELS]
    scores: dict[int, np.ndarray] = {}
    # A CPU gains little from batches, and without them a document's spans never depend on its neighbours' padding.
    alone = ([index] for index in range(len(windows)))
    for indices in alone if model.device.type == "cpu" else batches(windows, model.device):
        rows = [torch.tensor(windows[index], device=model.device) for index in indices]
        ids = pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with torch.inference_mode():
            logs = model(input_ids=ids, attention_mask=mask).logits.float().log_softmax(-1)
        merged = torch.stack([logs[..., group].logsumexp(-1) for group in columns], -1).cpu().numpy()
        if not np.isfinite(merged).all():
            raise CoLMLMError("The span annotator's scores are not finite. Use float32, or check its weights.")
        scores.update(zip(indices, merged, strict=True))
    return [scores[index] for index in range(len(windows))]
