"""Appendix A.6's perplexities against its formulas, one document and one lookup at a time."""

import math
import random
import statistics

import pytest
import torch
from helpers import DOCUMENTS, make_plain, row, stored_keys, write_lines
from training_helpers import towns

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import perplexity
from colmlm_hf.evaluation.likelihood import score
from colmlm_hf.evaluation.system import System
from colmlm_hf.modeling.loading import load_model

ROWS = [{**one, "facts": [{**fact, "answer": "some other words"} for fact in one["facts"]]} for one in towns(3)]
ROWS += [*DOCUMENTS[:2], row("bare", "Bare", "No fact stands here.")]


def perplexities(model, tokenizer, rows, kb=None, threshold=None, **options):
    system = System(model, tokenizer)
    system = system if kb is None else system.with_base(kb, threshold=threshold)
    documents = [parse_document(one, "row") for one in rows]
    return perplexity.perplexities(perplexity.document_losses(system, documents, **options))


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
        logits = model(torch.tensor([ids])).logits[0]
        logits[:, [] if block_of else list(model.config.control_ids)] = -torch.inf
        scores, inside = logits.log_softmax(-1), False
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
    more = {"dynamic_thresholded": expected["dynamic"], "tokens": count}
    assert perplexities(model, tokenizer, ROWS, kb, threshold=-1) == pytest.approx(expected | more, rel=1e-4)
    all_missed = perplexities(model, tokenizer, ROWS, kb, threshold=2, mask_control=True)
    assert all_missed["dynamic_thresholded"] == pytest.approx(expected["plain"], rel=1e-4)
    assert len({round(value, 1) for value in expected.values()}) == 4


def test_every_variant_scores_the_same_tokens_in_windows_and_after_a_leading_block(model, tokenizer, kb):
    rows = [row("long", "Long", "It is [412 metres] long. " * 20), row("first", "", "[Voss] designed it in [1961].")]
    model.lm_head.weight.data.zero_()  # every token now costs the same, so a perplexity shows any miscount
    figures, size = perplexities(model, tokenizer, rows, kb, max_length=48), len(tokenizer)
    texts = [f"Long\n\n{rows[0]['text']}", rows[1]["text"]]
    assert figures["tokens"] == sum(len(tokenizer(text).input_ids) for text in texts)
    assert [figures[name] for name in ("plain", "static", "dynamic")] == pytest.approx([size - 3, size, size], rel=1e-4)
    assert figures["dynamic_normalised"] == pytest.approx(size ** (1 + 21 / figures["tokens"]), rel=1e-4)


def test_a_standard_model_gets_plain_text_and_no_base(model, tokenizer, kb):
    plain = perplexities(model, tokenizer, ROWS)["plain"]
    model.config.method = "standard"
    assert perplexities(model, tokenizer, ROWS).keys() == {"tokens", "plain"}
    assert perplexities(model, tokenizer, ROWS)["plain"] == plain
    with pytest.raises(CoLMLMError, match="looks nothing up"):
        perplexities(model, tokenizer, ROWS, kb)


def test_a_converted_model_has_its_backbones_perplexity(tmp_path, colmlm):
    backbone, tokenizer = make_plain()
    for part in backbone, tokenizer:
        part.save_pretrained(tmp_path / "plain")
    model, converted = load_model(tmp_path / "plain", convert=True)
    for part in model, converted:
        part.save_pretrained(tmp_path / "converted")
    KnowledgeBase.create(tmp_path / "kb", model, converted).add_documents(DOCUMENTS)
    loss = count = 0
    for one in ROWS:
        ids = tokenizer(f"{one['title']}\n\n{one['text']}{tokenizer.eos_token}", return_tensors="pt").input_ids
        loss, count = loss + backbone(ids, labels=ids).loss.item() * (ids.numel() - 1), count + ids.numel() - 1
    data = write_lines(tmp_path / "rows.jsonl", [{**one, "facts": []} for one in ROWS])
    command = "eval", "perplexity", "--data", data, "--out", tmp_path / "runs", "--json", "--model"
    (plain,) = colmlm(*command, tmp_path / "plain").rows
    (ours,) = colmlm(*command, tmp_path / "converted", "--kb", tmp_path / "kb", "--mask-control-tokens").rows
    figures = [plain["metrics"]["plain"], *map(ours["metrics"].get, ("static", "dynamic", "dynamic_normalised"))]
    assert figures == pytest.approx([math.exp(loss / count)] * 4, rel=1e-5)
    assert plain["metrics"]["tokens"] == ours["metrics"]["tokens"] == count


@torch.no_grad()
def one_lookup_at_a_time(system, passage):
    """With no cache: (the text's loss, the loss of its <FACT> tokens, the facts found)."""
    control, stream, losses, found, banned = system.control, [], [0, 0], [], False
    for token, predicted in zip(passage.ids, passage.predicted, strict=True):
        if predicted and stream:
            logits = system.model(torch.tensor([stream])).logits[0, -1]
            logits[list(control) if banned and token != control.fact else []] = -torch.inf
            losses[token == control.fact] -= logits.log_softmax(-1)[token].item()
        stream, banned = [*stream, token], False
        if token == control.fact:
            state = system.model(torch.tensor([stream])).last_hidden_state[:, -1]
            text = [one for one in passage.ids[: nth(passage.ids, token, len(found))] if one != token]
            ((lookup, splice),) = system.method.retrieve(state, [text])
            stream, banned = stream + splice if splice else stream[:-1], not splice
            found.append(lookup.fact_id)
    return (*losses, found)


def nth(ids, token, number):
    return [place for place, one in enumerate(ids) if one == token][number]


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_with_shared_starts_hits_and_misses_equals_one_lookup_at_a_time(model, tokenizer, kb, seed):
    rng, fact = random.Random(seed), model.config.fact_token_id
    rows = [[]]
    for _ in range(8):
        start = rng.choice(rows)[: rng.randrange(5, 40)]
        rows.append(start + [fact if rng.random() < 0.15 else rng.randrange(250) for _ in range(rng.randrange(2, 25))])
    passages = [Passage(ids, [place % 7 != 3 for place in range(len(ids))]) for ids in [*rows[1:], rows[1], [fact, 5]]]
    system = System(model, tokenizer).with_base(kb, threshold=-1)
    scores = [lookup.score for one in score(system, passages) for lookup in one.lookups]
    system = system.at(statistics.fmean(scores))
    batched = score(system, passages)
    assert {lookup.hit for one in batched for lookup in one.lookups} == {True, False}
    for one, passage in zip(batched, passages, strict=True):
        loss, fact_loss, found = one_lookup_at_a_time(system, passage)
        assert (one.loss, one.fact_loss) == pytest.approx((loss, fact_loss), rel=1e-4)
        assert [lookup.fact_id for lookup in one.lookups] == found
