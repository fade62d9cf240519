"""Appendix A.6's perplexities against its formulas, one document and one lookup at a time."""

import math

import pytest
import torch
from helpers import DOCUMENTS, row, stored_keys
from training_helpers import towns

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.perplexity import perplexities

ROWS = [{**one, "facts": [{**fact, "answer": "some other words"} for fact in one["facts"]]} for one in towns(3)]
ROWS += [*DOCUMENTS[:2], row("bare", "Bare", "No fact stands here.")]


@torch.no_grad()
def written_out(model, tokenizer, block_of):
    """(loss of the text's tokens, loss of the <FACT> tokens, the number of the former)."""
    fact, fact_end, _ = model.config.control_ids
    text_loss = fact_loss = count = 0
    for one in ROWS:
        text, done = f"{one['title']}\n\n", 0
        for span in one["facts"] if block_of else ():
            text += one["text"][done : span["start"] - 1] + "<FACT>"
            done = span["start"] - 1
            text += f" {block_of(text, span.get('answer') or one['text'][span['start'] : span['end']])}</FACT>"
        ids = tokenizer(text + one["text"][done:] + tokenizer.eos_token).input_ids
        scores, inside = model(torch.tensor([ids])).logits[0].log_softmax(-1), False
        for position, token in enumerate(ids[1:]):
            if token == fact:
                fact_loss, inside = fact_loss - scores[position, token].item(), True
            elif inside:
                inside = token != fact_end
            else:
                text_loss, count = text_loss - scores[position, token].item(), count + 1
    return text_loss, fact_loss, count


def test_the_three_perplexities_follow_their_formulas(model, tokenizer, kb):
    keys, values = stored_keys(kb), {fact.fact_id: fact.value for fact in kb.list_facts()}

    def top_hit(text, answer):
        state = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1].numpy()
        return values[max(keys, key=lambda fact_id: keys[fact_id] @ state)]

    plain, _, count = written_out(model, tokenizer, None)
    static, _, static_count = written_out(model, tokenizer, lambda text, answer: answer)
    dynamic, opening, dynamic_count = written_out(model, tokenizer, top_hit)
    assert count == static_count == dynamic_count
    expected = {"plain": plain, "static": static, "dynamic": dynamic, "dynamic_normalised": dynamic + opening}
    expected = {name: math.exp(loss / count) for name, loss in expected.items()}
    assert perplexities(model, tokenizer, ROWS, kb) == pytest.approx({**expected, "tokens": count}, rel=1e-4)
    assert len({round(value, 1) for value in expected.values()}) == 4


def test_every_variant_scores_the_same_tokens_in_windows_and_after_a_leading_block(model, tokenizer, kb):
    rows = [row("long", "Long", "It is [412 metres] long. " * 20), row("first", "", "[Voss] designed it in [1961].")]
    model.lm_head.weight.data.zero_()  # every token now costs the same, so a perplexity shows any miscount
    figures, size = perplexities(model, tokenizer, rows, kb, max_length=48), len(tokenizer)
    texts = [f"Long\n\n{rows[0]['text']}", rows[1]["text"]]
    assert figures["tokens"] == sum(len(tokenizer(text).input_ids) for text in texts)
    assert [figures[name] for name in ("plain", "static", "dynamic")] == pytest.approx([size] * 3, rel=1e-4)
    assert figures["dynamic_normalised"] == pytest.approx(size ** (1 + 21 / figures["tokens"]), rel=1e-4)


def test_a_standard_model_gets_plain_text_and_no_base(model, tokenizer, kb):
    plain = perplexities(model, tokenizer, ROWS)["plain"]
    model.config.method = "standard"
    assert perplexities(model, tokenizer, ROWS).keys() == {"tokens", "plain"}
    assert perplexities(model, tokenizer, ROWS)["plain"] == plain
    with pytest.raises(CoLMLMError, match="looks nothing up"):
        perplexities(model, tokenizer, ROWS, kb)
    with pytest.raises(CoLMLMError, match="no text"):
        perplexities(model, tokenizer, [])
