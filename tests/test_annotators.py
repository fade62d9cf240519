import json
import pickle
import shutil
from dataclasses import replace
from itertools import pairwise
from unicodedata import normalize

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from questions import uncached
from safetensors.torch import load_file
from tiny_annotators import CORPUS, PLAIN, save_decoder, save_encoder, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from colmlm_hf import QuestionGenerator, SpanAnnotator
from colmlm_hf.annotation.branching import decode
from colmlm_hf.annotation.marking import FORMATS, PaperFormat
from colmlm_hf.annotation.questions import _checked
from colmlm_hf.annotation.rules import find_spans
from colmlm_hf.annotation.scores import span_scores
from colmlm_hf.annotation.tagging import Tagged
from colmlm_hf.annotation.words import units
from colmlm_hf.corpus.documents import Document, Fact, parse_document
from colmlm_hf.corpus.tags import from_tags, to_tags
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.packing import attention_mask
from colmlm_hf.training.question_generator import collate, examples
from colmlm_hf.training.subjects import hold_out

PARSED = [parse_document(row, "") for row in CORPUS]
AWKWARD = ["<FACT", "</FACT>", '<FACT q="a" a="b">', '" a="', '">', "&lt;", "&amp;", "&quot;", "FACT", "\n\n", " 1,5"]
AWKWARD += ["<|endoftext|>", "東京", "e\u0301", "👩‍👩‍👧", "Voss ", "\x00", "\r\n", "مرحبا "]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=6), max_size=25).map("".join)


@given(texts, st.data())
def test_markup_round_trips(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=8)))
    values = st.none() | texts.filter(bool)
    facts = [Fact(*span, data.draw(values), data.draw(values)) for span in pairwise(cuts) if data.draw(st.booleans())]
    assert from_tags(to_tags(text, facts)) == (text, facts)


def test_markup_from_other_programs_keeps_its_quotes_and_ampersands():
    text, facts = from_tags('By <FACT q="Who wrote "Up"?" a="R&B">R & B</FACT> &amp; co.')
    assert (text, facts) == ("By R & B &amp; co.", [Fact(3, 8, 'Who wrote "Up"?', "R&B")])


def test_every_span_is_a_slice_of_the_unchanged_text_on_word_boundaries(tmp_path):
    annotator, counts = SpanAnnotator(save_encoder(tmp_path)), []
    annotator.settings = {"max_length": 24}

    @given(texts, texts)
    def check(title, text):
        (outcome,) = annotator.annotate([Document("id", title, text)])
        starts, ends = ({unit[side] for unit in units(text)} for side in (0, 1))
        facts = outcome.document.facts
        assert all(fact.start in starts and fact.end in ends for fact in facts)
        row = {"id": "id", "title": title, "text": text, "facts": [vars(fact) for fact in facts]}
        assert parse_document(row, "") == outcome.document
        assert from_tags(to_tags(text, facts)) == (text, list(facts))
        counts.append(len(facts))

    check()
    assert sum(counts) > 50


@pytest.mark.parametrize("length", [16, 17, 40, 4096])
def test_windows_overlap_and_give_back_the_spans_they_were_labelled_with(length):
    text, spans = "", []
    for span in ["the Lantern Quartet", "東京都", "1,961.5", "Voss"] * 6:
        text += "She founded "
        spans.append((len(text), len(text) + len(span)))
        text += f"{span}. "
    tagged = Tagged(make_tokenizer(), Document("", "A title", text), length)
    assert all(len(window.ids) <= length for window in tagged.windows)
    assert all(window.kept.stop < len(window.ids) for window in tagged.windows[:-1])
    scores = [np.where(np.arange(3) == np.array(labels)[:, None], 0.0, -9.0) for labels in tagged.labels(spans)]
    assert tagged.spans(scores) == spans


def test_scores_of_spans():
    scores = span_scores([([(0, 4), (6, 8)], [(0, 4), (6, 12)]), ([], [(0, 2)])])
    assert scores == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "exact_f1": 0.4, "character_f1": 2 / 3})


def test_trained_annotators_give_back_their_corpus(tagger, asker):
    corpus = Dataset.from_list([{**row, "url": row["id"]} for row in PLAIN])
    mapped = corpus.map(SpanAnnotator(tagger), batched=True).map(QuestionGenerator(asker), batched=True)
    assert mapped.to_list() == [{**row, "url": row["id"]} for row in CORPUS]
    assert {path.suffix for folder in (tagger, asker) for path in folder.iterdir()} <= {
        ".json",
        ".safetensors",
        ".jinja",
        ".md",
    }


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("how", ["streamed", "two processes"])
def test_map_survives_a_first_batch_with_no_facts(tagger, asker, how):
    corpus = Dataset.from_list([{"id": "a", "title": None, "text": ""}, {"id": "b", "title": "", "text": None}, *PLAIN])
    options = {"batched": True, "batch_size": 2, "writer_batch_size": 2, "num_proc": 2, "with_rank": True}
    if how == "streamed":
        corpus, options = corpus.to_iterable_dataset(), {"batched": True, "batch_size": 2}
    rows = list(corpus.map(SpanAnnotator(tagger), **options).map(QuestionGenerator(asker), **options))
    assert [row["facts"] for row in rows] == [[], [], *(row["facts"] for row in CORPUS)]


def test_the_fingerprint_follows_the_weights_and_not_their_use(tagger, tmp_path):
    folder, corpus = shutil.copytree(tagger, tmp_path / "tagger"), Dataset.from_list(PLAIN)
    used = SpanAnnotator(folder)
    prints = [corpus.map(one, batched=True)._fingerprint for one in (used, used, SpanAnnotator(folder))]
    assert len(set(prints)) == 1 and len(pickle.dumps(used)) < 1000
    save_encoder(folder)
    assert corpus.map(SpanAnnotator(folder), batched=True)._fingerprint != prints[0]


def test_each_rank_takes_a_gpu(tagger, monkeypatch):
    placed, annotator = [], SpanAnnotator(tagger, dtype="float32")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    model = torch.nn.Linear(1, 1)
    monkeypatch.setattr(model, "to", lambda device: placed.append(str(device)) or model)
    monkeypatch.setattr(annotator, "_load", lambda: (model, None))
    for rank in (0, 1, 2):
        annotator._parts(rank)
    assert placed == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.gpu
def test_a_gpu_gives_the_same_corpus(tagger, asker):
    stages = (
        kind(folder, device="cuda", dtype="float32")
        for kind, folder in [(SpanAnnotator, tagger), (QuestionGenerator, asker)]
    )
    corpus = Dataset.from_list(PLAIN)
    for stage in stages:
        corpus = corpus.map(stage, batched=True)
    assert corpus.to_list() == CORPUS


def test_mistakes_are_explained(tagger, asker, tmp_path):
    corpus = Dataset.from_list(PLAIN)
    newer = shutil.copytree(tagger, tmp_path / "newer")
    (newer / "colmlm_annotator.json").write_text(json.dumps({"format_version": 2}))
    for attempt, message in [
        (lambda: corpus.map(SpanAnnotator(tagger)), "batched=True"),
        (lambda: corpus.map(QuestionGenerator(asker), batched=True), "Map a SpanAnnotator first"),
        (lambda: corpus.rename_column("text", "body").map(SpanAnnotator(tagger), batched=True), "Rename"),
        (lambda: corpus.with_format("numpy").map(SpanAnnotator(tagger), batched=True), "with_format"),
        (lambda: corpus.with_format("pandas").map(SpanAnnotator(tagger), batched=True), "with_format"),
        (lambda: SpanAnnotator(asker), "holds a question generator"),
        (lambda: SpanAnnotator(tmp_path / "absent"), "There is no span annotator"),
        (lambda: SpanAnnotator(newer), "newer release"),
        (lambda: SpanAnnotator(save_encoder(tmp_path / "other", ["yes", "no"])).annotate(PARSED), "is no span annot"),
    ]:
        with pytest.raises(CoLMLMError, match=message):
            attempt()


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (("How long is it?", "412 m"), Fact(0, 1, "How long is it?", "412 m")),
        (("How long is it?", "421 m"), Fact(0, 1, "How long is it?", "412 metres")),
        (("Is it 412 Metres long?", ""), "question has its answer"),
        (("It is long.", ""), "question is malformed"),
        (None, "question is malformed"),
    ],
)
def test_questions_are_checked(reply, expected):
    assert _checked(Fact(0, 1), "412 metres", reply) == expected


def test_a_question_that_is_cut_off_is_dropped_and_a_given_one_is_kept(asker):
    document = replace(PARSED[1], facts=(PARSED[1].facts[0], replace(PARSED[1].facts[1], question=None)))
    (outcome,) = QuestionGenerator(asker, max_new_tokens=2).annotate([document])
    assert outcome.document.facts == document.facts[:1] and outcome.drops == {"question was cut off": 1}


@pytest.fixture(params=[("compact", "llama"), ("paper", "qwen2")], ids=lambda pair: pair[0])
def untrained(request, tmp_path):
    folder = save_decoder(tmp_path, request.param[1])
    return AutoModelForCausalLM.from_pretrained(folder), FORMATS[request.param[0]](
        AutoTokenizer.from_pretrained(folder)
    )


def test_cached_questions_have_the_tokens_of_uncached_ones(untrained):
    model, form = untrained
    windows = [window for document in PARSED for length in (30, 500) for window in form.windows(document, length)]
    stops = set(range(0, model.config.vocab_size, 4))  # so that the replies end at different steps
    cached = decode(model, windows, 10, lambda reply: reply[-1] in stops)
    assert cached == uncached(model, windows, 10, stops)
    assert len({len(reply) for own in cached for reply in own}) > 1


def test_questions_in_one_sequence_train_as_separate_sequences(untrained):
    model, form = untrained
    rows = examples(form, PARSED, 500, None)
    batch = collate(rows)
    mask = attention_mask(batch.pop("reach"), model.dtype)
    together = model(**batch, attention_mask=mask, num_items_in_batch=1).loss
    apart = sum(
        model(torch.tensor([ids + reply]), labels=torch.tensor([[-100] * len(ids) + reply]), num_items_in_batch=1).loss
        for row in rows
        for prompt, reply in zip(row["prompts"], row["replies"], strict=True)
        for ids in [row["input_ids"] + prompt]
    )
    assert len(rows) == 3
    torch.testing.assert_close(together, apart)
    for one, other in zip(
        *(torch.autograd.grad(loss, [*model.parameters()]) for loss in (together, apart)), strict=True
    ):
        torch.testing.assert_close(one, other, atol=2e-3, rtol=1e-3)


def test_windows_hold_every_fact_once(untrained):
    @given(texts, st.integers(16, 60), st.data())
    def check(text, length, data):
        facts = tuple(Fact(*unit) for unit in units(text) if data.draw(st.booleans()))
        windows = list(untrained[1].windows(Document("", "Title", text, facts), length))
        assert tuple(fact for window in windows for fact in window.facts) == facts
        assert all(len(window.prompts) == len(window.facts) for window in windows)

    check()


def test_a_stand_in_for_the_authors_generator_loads_by_repo_id_and_gets_their_prompt(tmp_path, monkeypatch):
    backbone = save_decoder(tmp_path / "backbone", "qwen2")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(backbone), AutoTokenizer.from_pretrained(backbone)
    tokenizer.add_tokens(list(PaperFormat._TAGS))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    get_peft_model(model, LoraConfig(target_modules="all-linear")).save_pretrained(
        tmp_path / "hub", save_embedding_layers=True
    )
    tokenizer.save_pretrained(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo_id, **options: tmp_path / "hub")
    generator = QuestionGenerator("lil-lab/CoLMLM-Question-Generator", max_new_tokens=2)
    document = Document("", "", "By Voss in 1907. <DOC_SEP>", (Fact(3, 7), Fact(11, 15)))
    form, ((window,),) = generator._windows([document], None)
    assert tokenizer.decode(window.ids + window.prompts[1]).partition("user\n")[2] == (
        "By <FACT>1<FACT_ID>Voss</FACT> in <FACT>2<FACT_ID>1907</FACT>. < DOC_SEP><DOC_SEP>\n\n"
        "What are the question and paraphrased answer for <FACT>2<FACT_ID>?\n<|endoftext|>\n<|im_start|>assistant\n"
    )
    assert form.read("1907", "<QUESTION>When?</QUESTION><ANSWER>in 1907</ANSWER>") == ("When?", "in 1907")
    assert generator.annotate([document])[0].drops.total() == 2


def test_labels_are_known_by_their_first_letter_in_any_order(tagger, tmp_path):
    model, tokenizer = SpanAnnotator(tagger)._parts(None)
    for parameter in model.classifier.parameters():
        parameter.data = parameter.data[[1, 2, 0]]
    model.config.id2label = {0: "B-FACT", 1: "I-FACT", 2: "O"}
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert SpanAnnotator(tmp_path).annotate(PARSED) == SpanAnnotator(tagger).annotate(PARSED)


def test_held_out_scores_are_those_of_the_saved_annotator(tmp_path):
    flags = "--max_steps", 30, "--max_length", 16, "--held_out_documents", 1, "--per_device_eval_batch_size", 1
    folder = train("span", tmp_path, *flags, "--train_sampling_strategy", "group_by_length")
    (held_out,) = hold_out(PARSED, 1, 42)[1]
    found = SpanAnnotator(folder).annotate([held_out])[0].document
    scores = span_scores([[[(fact.start, fact.end) for fact in one.facts] for one in (found, held_out)]])
    assert json.loads((folder / "eval_results.json").read_text())["eval_character_f1"] == scores["character_f1"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--held_out_documents", -1], "0 or more"),
        (["--resume_from_checkpoint", "absent"], "no complete checkpoint at absent"),
        (["--eval_strategy", "epoch"], "nothing to evaluate on"),
        (["--output_dir", __file__], "Give a folder as --output_dir"),
    ],
)
def test_bad_settings_are_explained(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train("span", tmp_path, *flags)


def test_rules_keep_accents_with_their_letters():
    text = normalize("NFD", "It was built by Jean-François García-Muñoz in Saint-Étienne.")
    assert [normalize("NFC", text[slice(*span)]) for span in find_spans(text)] == [
        "Jean-François García-Muñoz",
        "Saint-Étienne",
    ]


@pytest.mark.parametrize("size", ["starter", "paper"])
@pytest.mark.parametrize(
    ("kind", "name"), [(SpanAnnotator, "span-annotator"), (QuestionGenerator, "question-generator")]
)
def test_the_recipes_train(tmp_path, size, kind, name):
    flags = "--max_steps", 3, "--held_out_documents", 1, "--gradient_accumulation_steps", 1
    folder = train(name.partition("-")[0], tmp_path, *flags, recipe=f"{size}-{name}.yaml")
    assert 0 < json.loads((folder / "eval_results.json").read_text())["eval_loss"] < 10
    trained, backbone = (
        kind(folder)._parts(None)[0].state_dict(),
        load_file(tmp_path / "backbone" / "model.safetensors"),
    )
    assert any(not torch.equal(trained[name], weight) for name, weight in backbone.items() if "layers.1.mlp" in name)
