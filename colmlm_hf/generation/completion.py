"""Text in, cited text out: what `colmlm generate` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.corpus.markup import start_ids, text_ids
from colmlm_hf.generation.prompts import check_length, left_padded
from colmlm_hf.generation.rows import continuation
from colmlm_hf.knowledge.records import Record


def complete(model: Any, tokenizer: Any, prompts: Sequence[str], batch_size: int, **options: Any) -> Iterator[Record]:
    """Each prompt's continuation and lookups, in order. `options` go to `generate`."""
    start = start_ids(tokenizer)
    encoded = [start + text_ids(tokenizer, check_text(prompt, "A prompt")) for prompt in prompts]
    for ids in encoded:
        check_length(len(ids), model.config.context_length)
    for first in range(0, len(prompts), batch_size):
        batch = encoded[first : first + batch_size]
        # Not EOS as the padding, which a repetition penalty would then hold back in padded rows alone.
        inputs = {
            name: ids.to(model.device) for name, ids in left_padded(batch, model.config.question_token_id).items()
        }
        output = model.generate(**inputs, **options, tokenizer=tokenizer, return_dict_in_generate=True)
        for row, new in enumerate(output.sequences[:, inputs["input_ids"].shape[1] :].tolist()):
            yield Record(
                prompt=prompts[first + row],
                text=continuation(tokenizer, batch[row], new),
                lookups=output.lookups[row],
                stop_reason=output.stop_reasons[row],
            )
