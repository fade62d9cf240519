"""Training keys that are read from plain text: the pieces of a document, and the choice among keys or none."""

import pytest
import torch
from helpers import make_model, row
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import QUIET

from colmlm_hf import CoLMLMTrainingArguments
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.training.choosing import choice_loss, rivals_hidden
from colmlm_hf.training.collator import collate
from colmlm_hf.training.pieces import NO_ANSWER, PieceEncoder


def pieces_of(record, **settings):
    model, tokenizer = make_model(recipe="starter")
    args = CoLMLMTrainingArguments("unused", **{**QUIET, "late_key_weight": 0.2, **settings})
    return PieceEncoder(tokenizer, model.config, args)(parse_document(record, "row")), model.config.control_ids


@given(st.integers(1, 5), st.lists(st.integers(-1, 4), min_size=1, max_size=6))
def test_the_loss_is_the_choice_among_keys_and_none(keys, answers):
    torch.manual_seed(keys)
    answers = [min(answer, keys - 1) for answer in answers]
    logits, none, expected = torch.randn(len(answers), keys), torch.tensor(0.3).exp(), 0
    for scores, answer in zip(logits.exp(), answers, strict=True):
        expected -= ((none if answer == NO_ANSWER else scores[answer]) / (none + scores.sum())).log()
        if answer != NO_ANSWER:
            expected -= 0.25 * (none / (none + scores.sum() - scores[answer])).log()
    torch.testing.assert_close(choice_loss(logits, torch.tensor(answers), 0.3), expected, atol=1e-4, rtol=1e-4)


def test_a_key_with_the_answers_value_is_no_rival():
    hidden = rivals_hidden(torch.zeros(2, 3), torch.tensor([0, NO_ANSWER]), torch.tensor([7, 8, 7])).isinf()
    assert hidden.tolist() == [[False, False, True], [False] * 3]


def test_unasked_facts_starts_and_unanswerable_questions():
    record = {**row("a", "Mill", "It [opened] in [1822] at [Harlow]."), "metadata": {"unanswerable": ["Who built it?"]}}
    record["facts"][0]["question"], record["facts"][2]["question"] = None, "The mill stands at…"
    (piece,), control = pieces_of(record, language_share=0)
    assert piece.answers == [1, 2, NO_ANSWER] and not any(piece.passage.predicted)
    assert [ids[-1] for ids in piece.questions] == [control.question, control.fact, control.question]
    batch = collate([piece, piece])
    assert batch["answers"].tolist() == [1, 2, NO_ANSWER, 4, 5, NO_ANSWER]
    assert batch["input_ids"][0, batch["keys"]].tolist() == [control.fact] * 6


@pytest.mark.parametrize(("asked", "share", "kinds"), [(True, 0, "k"), (True, 1, "kl"), (False, 0, "l")])
def test_the_next_token_loss_reads_a_document_with_its_blocks(asked, share, kinds):
    record = row("a", "Mill", "It opened in [1822].")
    record["facts"][0]["question"] = "When?" if asked else None
    pieces, control = pieces_of(record, language_share=share)
    assert "".join("l" if control.fact in piece.passage.ids else "k" for piece in pieces) == kinds
    assert [any(piece.passage.predicted) for piece in pieces] == [kind == "l" for kind in kinds]


def test_unanswerable_questions_must_be_a_list():
    with pytest.raises(ValueError, match='"unanswerable" in its metadata must be a list'):
        pieces_of({**row("a", "", "It is [here]."), "metadata": {"unanswerable": "Who?"}})


def test_an_unanswerable_question_goes_to_the_window_with_its_words():
    text = "It was designed by [Henrietta Voss]. " + "So. " * 30 + "The kettle costs [$64]."
    record = {**row("a", "", text), "metadata": {"unanswerable": ["kettle warranty", "designed in"]}}
    pieces, _ = pieces_of(record, language_share=0, max_length=64)
    tokenizer = make_model()[1]
    assert [tokenizer.decode(piece.questions[-1][:-1]) for piece in pieces] == ["designed in", "kettle warranty"]
