"""Scoring the nearest facts anew, and fitting that on held-out documents."""

import random

import pytest
import torch
from helpers import DOCUMENTS, about, as_json, make_model, row, with_random_ranker

from colmlm_hf import CoLMLMForCausalLM, KnowledgeBase
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.corpus.surroundings import Surroundings
from colmlm_hf.modeling.matching import FACT_FEATURES, WORD_FEATURES, match
from colmlm_hf.training.arguments import RunArguments
from colmlm_hf.training.calibration import calibrate


@pytest.fixture
def ranked(tmp_path):
    model, tokenizer = make_model(recipe="starter")
    kb = KnowledgeBase.create(tmp_path / "ranked", with_random_ranker(model), tokenizer)
    kb.add_documents(DOCUMENTS)
    return model, tokenizer, kb


def test_a_ranker_that_is_not_fitted_leaves_the_keys_scores(tmp_path):
    kb = KnowledgeBase.create(tmp_path / "kb", *make_model(recipe="starter"))
    kb.add_documents(DOCUMENTS)
    assert kb.search("Who?", 3) == kb._search(kb._encoder().queries(["Who?"]), 3)[0]


def test_ask_and_search_agree_and_differ_from_the_keys_alone(ranked):
    model, _, kb = ranked
    found = kb.search("Who designed it?", 8)
    (lookup,) = model.ask("Who designed it?", kb, -1).lookups
    assert (lookup.fact_id, lookup.score) == (found[0].fact_id, found[0].score)
    assert [fact.score for fact in found] == sorted((fact.score for fact in found), reverse=True)
    (by_keys,) = kb._search(kb._encoder().queries(["Who designed it?"]), 8)
    assert [fact.fact_id for fact in found] != [fact.fact_id for fact in by_keys]


def test_a_score_depends_on_no_other_document_and_an_empty_base_misses(ranked):
    model, _, kb = ranked
    before = {fact.fact_id: fact.score for fact in kb.search("How long is it?", 8) if fact.document_id == "viaduct"}
    kb.delete(document_id="orlan")
    kb.delete(document_id="kettle")
    assert {fact.fact_id: fact.score for fact in kb.search("How long is it?", 8)} == pytest.approx(before, abs=1e-5)
    kb.delete(document_id="viaduct")
    assert model.ask("How long is it?", kb, -1).answer is None


def test_a_fact_that_changes_during_a_lookup_is_not_cited(ranked, monkeypatch):
    _, _, kb = ranked
    search = kb._search

    def overtaken(queries, k):
        found = search(queries, k)
        kb.delete(1)
        kb.edit(5, "Edda Voss")
        return found

    monkeypatch.setattr(kb, "_search", overtaken)
    assert {fact.fact_id for fact in kb.search("Who?", 8)} == {2, 3, 4, 6, 7, 8}


def test_a_correction_gets_a_lead_and_no_other_fact_does(ranked, monkeypatch):
    _, _, kb = ranked
    kb.edit(5, "Edda Voss")
    led = {fact.fact_id: fact.score for fact in kb.search("Who?", 8)}
    monkeypatch.setattr("colmlm_hf.modeling.ranker.CORRECTION_LEAD", 0)
    assert [fact.fact_id for fact in kb.search("Who?", 8) if led[fact.fact_id] != fact.score] == [5]
    assert led[5] > next(fact.score for fact in kb.search("Who?", 8) if fact.edited)


def test_a_ranker_of_fewer_features_ignores_the_others(ranked):
    model, _, kb = ranked
    tables = model.ranker.state_dict()
    tables["word_in"][:, -4:-1] = 0
    expected = kb.search("Who designed it?", 8)
    earlier = torch.cat([tables["word_in"][:, :-4], tables["word_in"][:, -1:]], 1)
    tables["word_in"].fill_(1)
    model.ranker.load_state_dict({**tables, "word_in": earlier})
    assert kb.search("Who designed it?", 8) == expected


def test_a_word_that_the_sentence_lacks_is_told_apart_if_the_document_has_it():
    text = "The pump weighs 40 kg. " + "So. " * 100 + "Its warranty is short."
    around = Surroundings.of("", text, (16, 21), (0, 22))
    words = match(*make_model(recipe="starter"), "pump warranties price", True, [around], torch.zeros(1, 2)).words
    present, _, near = words[0, :, -3:].T.tolist()
    assert present == [1, 1, 0] and near[0] > near[1] > near[2] == 0


def test_the_ranker_is_saved_with_the_model_and_works_in_bf16(tmp_path, ranked):
    model, _, kb = ranked
    model.save_pretrained(tmp_path / "saved")
    again = CoLMLMForCausalLM.from_pretrained(tmp_path / "saved")
    assert as_json(again.ask("Who?", kb, -1)) == about(model.ask("Who?", kb, -1))
    assert again.bfloat16().ask("Who?", kb, -1).lookups[0].score == pytest.approx(kb.search("Who?")[0].score, abs=0.1)


@pytest.mark.parametrize("query", ["", "?!", "日本語", "word " * 100])
def test_any_query_matches_any_surroundings(query):
    facts = [Surroundings("", "", "", "", "%", "", "", ""), Surroundings(*["many words " * 50] * 8)]
    matches = match(*make_model(recipe="starter"), query, True, facts, torch.zeros(2, 2))
    assert matches.words.shape[::2] == (2, WORD_FEATURES) and matches.facts.shape == (2, FACT_FEATURES)
    assert all(part.isfinite().all() for part in matches)


def test_surroundings_have_the_headings_above_innermost_first():
    text = "# Pump\n\n## Model K\n\nIt hums.\n\n### Care\n\nOil it weekly at most."
    start = text.index("weekly")
    around = Surroundings.of("Pump", text, (start, start + 6), (text.index("Oil"), len(text)))
    assert (around.headings, around.left, around.value) == ("### Care ## Model K", "Oil it ", "weekly")


def test_calibration_fits_a_ranker_that_beats_random_keys_and_abstains(tmp_path):
    rng, documents = random.Random(0), []
    for number in range(45):
        name = "".join(rng.sample("bcdfghklmnprstvz", 6)).title()
        parts = [f"It {verb} in [{1000 + 3 * number + place}]." for place, verb in enumerate(("opened", "burnt"))]
        record = row(name, name, " ".join(rng.sample(parts, 2)))
        for fact in record["facts"]:
            fact["question"] = f"When was {name} {record['text'][: fact['start']].split()[-2]}?"
        documents.append(parse_document({**record, "metadata": {"unanswerable": [f"When was {name} sold?"]}}, "row"))
    model, tokenizer = make_model(recipe="starter")
    run = RunArguments(calibration_abstention=0.8, calibration_unstated=0.7, calibration_base_size=90)
    figures = calibrate(model, tokenizer, documents, run)
    assert model.ranker.is_fitted and figures["right_without_threshold"] > figures["right_by_keys_alone"] + 0.2
    assert figures["abstention"] >= 0.75 and figures["abstention_on_unstated"] >= 0.62
    assert model.config.retrieval_threshold == figures["threshold"]
