"""An extractive reader that was trained on SQuAD."""

from collections.abc import Callable

import torch

READER = "distilbert/distilbert-base-cased-distilled-squad"
_ANSWER_TOKENS = 30


def load_reader() -> Callable[[str, str], str]:
    """A function from a question and a text to the likeliest span of that text."""
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(READER), AutoTokenizer.from_pretrained(READER)

    @torch.inference_mode()
    def read(question: str, text: str) -> str:
        pair = tokenizer(question, text, truncation="only_second", return_offsets_mapping=True)
        output = model(torch.tensor([pair["input_ids"]]))
        inside = torch.tensor([one == 1 for one in pair.sequence_ids()])
        allowed = (inside[:, None] & inside).triu().tril(_ANSWER_TOKENS)
        scores = (output.start_logits[0, :, None] + output.end_logits[0]).masked_fill(~allowed, -torch.inf)
        first, last = divmod(int(scores.argmax()), len(scores))
        return text[pair["offset_mapping"][first][0] : pair["offset_mapping"][last][1]]

    return read
