"""From corpora to batches: the token cache, packing, mixing, streams and positions."""

import json
import os
from collections import Counter
from itertools import islice
from unittest.mock import patch

import pytest
from helpers import make_model, row, run_python, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from training_helpers import QUIET, towns

from colmlm_hf import CoLMLMTrainingArguments
from colmlm_hf.corpus.biographies import RELATIONS, invent_people
from colmlm_hf.corpus.documents import INCOMPLETE, parse_document
from colmlm_hf.corpus.markup import visible_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.pipeline.corpus_files import corpus_row, write_rows
from colmlm_hf.resources import home
from colmlm_hf.training import mixture as mixing
from colmlm_hf.training.corpora import MappedCorpus, Order, StreamedCorpus
from colmlm_hf.training.feed import Feed
from colmlm_hf.training.mixture import Mixture, fill_rows
from colmlm_hf.training.pieces import PieceEncoder

MODEL, TOKENIZER = make_model()
KINDS = pytest.mark.parametrize("kind", [MappedCorpus, StreamedCorpus])
NEVER = 10**9


def arguments(**settings):
    return CoLMLMTrainingArguments("unused", **{**QUIET, "max_length": 128, **settings})


def opened(kind, *inputs, held_out=(), **settings):
    corpus = kind(inputs, PieceEncoder(TOKENIZER, MODEL.config, arguments(**settings)))
    corpus.prepare(held_out)
    return corpus


def titles(mixture, rows):
    pieces = (piece for drawn, _ in rows for piece in mixture.pieces(drawn))
    return [TOKENIZER.decode(piece.passage.ids).partition("\n")[0] for piece in pieces]


def take(mixture, count, order=Order(0), cooldown=NEVER):  # noqa: B008
    return list(islice(mixture.rows(mixture.start(), order, cooldown), count))


def shards(folder, rows, count):
    folder.mkdir()
    size = len(rows) // count
    for index in range(count):
        write_lines(folder / f"{index:02}.jsonl", rows[index * size : (index + 1) * size])
    return str(folder)


@given(st.lists(st.integers(1, 130), max_size=60))
def test_every_piece_is_in_one_row_that_has_room(lengths):
    rows = fill_rows(lengths, 100)
    assert sorted(index for one in rows for index in one) == list(range(len(lengths)))
    sums = [sum(lengths[index] for index in one) for one in rows]
    assert all(total <= 100 or len(one) == 1 for total, one in zip(sums, rows, strict=True))
    assert len(sums) < 2 or sum(sorted(sums)[:2]) > 100  # no two rows could have been one


def test_a_long_document_is_cut_between_blocks_and_keeps_its_title():
    long = row("long", "Viaduct", " ".join(f"It is [{n} metres] long." for n in range(40)))
    for fact in long["facts"]:
        fact["question"] = f"Is it{long['text'][fact['start'] - 1 : fact['end']]}"
    corpus, control = opened(MappedCorpus, [long], max_length=64), MODEL.config.control_ids
    pieces = [corpus.piece(index) for index in range(corpus.size.pieces)]
    texts = [TOKENIZER.decode(visible_ids(piece.passage.ids, control)) for piece in pieces]
    assert len(pieces) > 5 and max(len(piece.passage) for piece in pieces) <= 64
    assert "".join(text.removeprefix("Viaduct\n\n") for text in texts) == long["text"] + TOKENIZER.eos_token
    assert all(text.startswith("Viaduct\n\n") for text in texts) and corpus.size.pairs == 40
    for passage, questions, *_ in pieces:
        for key, question in zip(passage.keys, questions, strict=True):
            value = TOKENIZER.decode(passage.ids[key + 1 : passage.ids.index(control.fact_end, key)])
            assert TOKENIZER.decode(question) == f"Is it{value}<FACT-q>"


def test_tokens_are_cached_until_the_file_or_the_settings_change(tmp_path, monkeypatch):
    folder, encoded, real = shards(tmp_path / "corpus", towns(20), 2), [], PieceEncoder.__call__
    monkeypatch.setattr(PieceEncoder, "__call__", lambda self, one: encoded.append(one) or real(self, one))

    def tokenized(**settings):
        encoded.clear()
        opened(MappedCorpus, folder, **settings)
        return len(encoded)

    assert [tokenized(), tokenized(), tokenized(seed=5, held_out=["Town 1"])] == [20, 0, 0]
    assert [tokenized(max_length=64), tokenized(method="standard"), tokenized(late_key_weight=1)] == [20] * 3
    write_lines(tmp_path / "corpus/01.jsonl", towns(3))
    assert tokenized() == 3


@pytest.mark.parametrize("workers", [1, 2])
def test_cached_pieces_are_the_encoders(tmp_path, workers):
    encode = PieceEncoder(TOKENIZER, MODEL.config, arguments(late_key_weight=0.5, max_length=48))
    corpus = MappedCorpus([shards(tmp_path / "corpus", towns(12), 3)], encode)
    corpus.prepare(workers=workers)
    expected = [piece for one in towns(12) for piece in encode(parse_document(one, "row"))]
    for piece in expected:
        piece.passage.first_character = 0
    assert [corpus.piece(index) for index in range(corpus.size.pieces)] == expected


def test_a_failed_shard_leaves_nothing_that_passes_for_its_tokens(tmp_path):
    path = write_lines(tmp_path / "corpus.jsonl", [*towns(3), {"text": "A", "facts": [{"start": 0, "end": 9}]}])
    for _ in range(2):
        with pytest.raises(CoLMLMError, match=r"corpus\.jsonl, line 4: the span 0:9"):
            opened(MappedCorpus, str(path))


@KINDS
@pytest.mark.parametrize("form", ["parquet", "markup"])
def test_every_form_that_annotate_writes_gives_the_same_rows(tmp_path, kind, form):
    rows = [corpus_row(parse_document(one, "row"), markup=form == "markup") for one in towns(10)]
    suffix = "parquet" if form == "parquet" else "jsonl"
    write_rows(tmp_path / f"corpus.{suffix}", suffix, rows, markup=form == "markup")
    assert opened(kind, str(tmp_path / f"corpus.{suffix}")).size == opened(kind, towns(10)).size


@KINDS
def test_each_pass_has_every_usable_document_once_in_a_new_order(tmp_path, kind):
    rows = [*towns(30), *({**one, "metadata": {INCOMPLETE: True}} for one in towns(3, first=30))]
    mixture = Mixture([opened(kind, shards(tmp_path / "corpus", rows, 3), held_out=["Town 4"])], packing=False)
    seen = titles(mixture, take(mixture, 58))
    assert sorted(seen[:29]) == sorted(seen[29:]) == sorted(f"Town {n}" for n in range(30) if n != 4)
    assert seen[:29] != seen[29:]


@KINDS
def test_weights_are_shares_of_tokens_and_change_at_the_cooldown(kind):
    long = [{**one, "text": one["text"] + " So." * 12} for one in towns(7, kind="Long")]
    mixture = Mixture([opened(kind, towns(300)), opened(kind, long), opened(kind, towns(99))], [3, 1, 0], [0, 1, 1])

    def shares(rows):
        tokens = Counter()
        for drawn, _ in rows:
            for draw in drawn:
                tokens[draw.corpus] += draw.length
        return [tokens[corpus] / tokens.total() for corpus in range(3)]

    rows = take(mixture, 600, cooldown=300)
    assert shares(rows[:300]) == pytest.approx([0.75, 0.25, 0], abs=0.02) and shares(rows[:300])[2] == 0
    assert shares(rows[300:]) == pytest.approx([0, 0.5, 0.5], abs=0.02) and shares(rows[300:])[0] == 0


def test_a_very_small_corpus_in_a_mix_does_not_spoil_the_packing():
    mixture = Mixture([opened(MappedCorpus, rows, max_length=512) for rows in (towns(300), towns(2))], [1, 1])
    assert sum(draw.length for drawn, _ in take(mixture, 100) for draw in drawn) > 0.95 * 100 * 512


def test_a_damaged_cache_file_is_named(tmp_path):
    opened(MappedCorpus, path := str(write_lines(tmp_path / "corpus.jsonl", towns(9))))
    (cached,) = home().glob("tokens/*.arrow")
    os.truncate(cached, cached.stat().st_size // 2)
    with pytest.raises(CoLMLMError, match=f"{cached.name} are damaged"):
        opened(MappedCorpus, path)


@pytest.fixture(scope="module", params=[MappedCorpus, StreamedCorpus])
def mixed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    bad = [one if n % 5 else {"text": None} for n, one in enumerate(towns(40))]
    first = shards(folder / "first", bad if request.param is StreamedCorpus else towns(40), 20)
    with patch.dict(os.environ, COLMLM_HOME=str(folder)):
        corpora = [opened(request.param, one, max_length=64) for one in (first, towns(9, kind="Other"))]
    return Mixture(corpora, [2, 1], [1, 3])


@settings(max_examples=25)
@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from([Order(0), Order(None), Order(1, 1, 2), Order(2, 0, 3)]))
def test_any_position_goes_on_as_if_unbroken(mixed, stop, cooldown, order):
    with patch.multiple(mixing, _MAPPED_ROUND_ROWS=4, _STREAMED_ROUND_ROWS=4):
        unbroken = take(mixed, stop + 20, order, cooldown)
        position = json.loads(json.dumps(unbroken[stop][1]))
        assert list(islice(mixed.rows(position, order, cooldown), 19)) == unbroken[stop + 1 :]


@pytest.mark.parametrize("files", [1, 2, 16])
def test_ranks_share_out_a_stream_and_each_sees_a_mix_of_a_sorted_corpus(tmp_path, files):
    rows = towns(32) + towns(32, kind="Other")
    mixture = Mixture([opened(StreamedCorpus, shards(tmp_path / "corpus", rows, files))], packing=False)
    seen = [titles(mixture, take(mixture, 32, Order(0, rank, 2))) for rank in range(2)]
    assert sorted(seen[0] + seen[1]) == sorted(one["title"] for one in rows)
    assert all({title.split()[0] for title in own[:12]} == {"Town", "Other"} for own in seen)


def test_a_mapped_step_holds_the_same_mixed_rows_on_any_number_of_ranks(monkeypatch):
    mixture = Mixture([opened(MappedCorpus, towns(32) + towns(32, kind="Other"))], packing=False)

    def steps(ranks):
        monkeypatch.setattr(CoLMLMTrainingArguments, "world_size", ranks)
        found = [Counter(), Counter()]
        for rank in range(ranks):
            monkeypatch.setattr(CoLMLMTrainingArguments, "process_index", rank)
            args = arguments(global_batch_size=24, per_device_train_batch_size=4)
            feed, text = Feed(mixture, args), ""
            for step in found:
                for batch in islice(feed, args.gradient_accumulation_steps):
                    step.update(batch["questions"].tolist())
                    text += TOKENIZER.decode(batch["input_ids"][0])
            assert "Town" in text and "Other" in text
        return found

    assert steps(1) == steps(2) == steps(4) and steps(1)[0] != steps(1)[1]


@pytest.mark.parametrize(("kind", "workers"), [(MappedCorpus, 2), (StreamedCorpus, 1)])
def test_workers_change_neither_batches_nor_positions(kind, workers):
    mixture = Mixture([opened(kind, towns(30))])

    def read(workers):
        feed = Feed(mixture, arguments(max_steps=9, per_device_train_batch_size=2, dataloader_num_workers=workers))
        batches = [(batch["input_ids"].tolist(), feed.position) for batch in islice(feed, 9)]
        feed.close()
        return batches

    assert read(workers) == read(0)


BAD_ROWS = {
    "overlap": '{"text": "A b", "facts": [{"start": 0, "end": 3}, {"start": 2, "end": 3}]}',
    "outside the text": '{"text": "A", "facts": [{"start": 0, "end": 2, "question": "?"}]}',
    'no "question"': '{"text": "A", "facts": [{"start": 0, "end": 1, "question": " "}]}',
    'no "text"': '{"title": "A"}',
    "not valid JSON": '{"text": "A", "fa',
    "expected an object": "5",
}


@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_named_before_training(tmp_path, fault):
    path = write_lines(tmp_path / "corpus.jsonl", towns(2))
    path.write_text(path.read_text() + BAD_ROWS[fault])
    with pytest.raises(CoLMLMError, match=f"corpus.jsonl, line 3: .*{fault}"):
        opened(MappedCorpus, str(path))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_skips_bad_rows_and_counts_each_once(tmp_path, caplog, ranks):
    lines = [line for pair in zip(BAD_ROWS.values(), map(json.dumps, towns(6)), strict=True) for line in pair]
    (tmp_path / "corpus.jsonl").write_text("\n".join(lines))
    mixture = Mixture([opened(StreamedCorpus, str(tmp_path / "corpus.jsonl"))], packing=False)
    taken = [take(mixture, 6 // ranks, Order(0, rank, ranks)) for rank in range(ranks)]
    assert sorted(title for rows in taken for title in titles(mixture, rows)) == [f"Town {n}" for n in range(6)]
    assert sum(rows[-1][1]["skipped"] for rows in taken) == 6
    assert "corpus.jsonl, line 1: the spans 0:3 and 2:3 overlap" in caplog.text


def test_a_stream_that_starves_a_rank_is_an_error_and_not_a_hang():
    with pytest.raises(CoLMLMError, match="too few documents for 2 ranks"):
        take(Mixture([opened(StreamedCorpus, towns(1))]), 1, Order(0, 1, 2))


FROM_THE_HUB = """
from pathlib import Path
from colmlm_hf.resources import home
from colmlm_hf.training.pretrain import main

for flags in (["--streaming"], [], []):
    main(["tiny", "--dataset", "org/towns", "--held_out_documents", "0", "--eval_strategy", "no", "--dry_run", *flags])
    print(sorted(path.stat().st_mtime_ns for path in home().glob("tokens/*.arrow")))
main(["tiny", "--dataset", "org/towns", "--streaming", "--max_steps", "2"])
print(Path("runs/tiny/model.safetensors").exists())
"""


def test_a_hub_corpus_is_streamed_or_cached_by_shard(tmp_path, hub):
    shards(tmp_path / "towns", towns(30), 3)
    hub.add("org/towns", tmp_path / "towns", "dataset")
    printed = run_python(FROM_THE_HUB).splitlines()
    corpora = [line for line in printed if line.startswith("corpus")]
    assert len(corpora) == 3 and all("org/towns" in line and "and 60 pairs" in line for line in corpora)
    streamed, cached, again = (json.loads(line) for line in printed if line.startswith("["))
    assert (streamed, len(cached), again, printed[-1]) == ([], 3, cached, "True")


def test_a_probes_wording_is_in_none_of_its_persons_texts_and_in_no_indexed_one():
    people = invent_people(200)
    assert len({person.name for person in people}) == 200 and people == invent_people(200)

    def wordings(text, name):
        return {sentence.replace(name, "{}").rpartition(" ")[0] for sentence in text.text.split(". ")}

    indexed = {wording for person in people for wording in wordings(person.texts[0], person.name)}
    for person in people:
        seen = indexed.union(*(wordings(text, person.name) for text in person.texts))
        assert len(wordings(person.unseen, person.name) - seen) == len(RELATIONS)
        for text in (*person.texts, person.unseen):
            assert sorted(text.text[fact.start : fact.end] for fact in text.facts) == sorted(person.values)
