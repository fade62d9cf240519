import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_server import Response, ScriptedServer, completion, error, tag_years

from colmlm_hf.annotation.leaks import LEAKS_ANSWER
from colmlm_hf.annotation.seed.alignment import BROKEN, DRIFTED, TOO_LONG, align
from colmlm_hf.annotation.seed.annotator import NO_COPY, OVER_BUDGET, SeedAnnotator
from colmlm_hf.annotation.seed.chunks import chunks, estimate_tokens
from colmlm_hf.annotation.seed.endpoint import CUT_OFF, EMPTY, FAILED, REFUSED, TIMED_OUT
from colmlm_hf.annotation.seed.later_text import LEAKS_LATER_TEXT
from colmlm_hf.annotation.seed.prompt import PROMPT
from colmlm_hf.annotation.words import units
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Document, Fact
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.corpus.tags import to_tags
from colmlm_hf.errors import CoLMLMError

KEY = "sk-made-up-0123456789abcdef"
SHORT = Document("short", "Tessa Orlan", "Orlan founded the quartet in 1988.")
YEARS = [str(year) for year in range(1901, 1907)]
# One chunk to a sentence when chunk_tokens is 16.
LONG = Document("long", "", " ".join(f"The quartet went on a very long tour in {year}." for year in YEARS))
MANY = [Document(str(year), "", f"It opened in {year}.") for year in range(1900, 1940)]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("COLMLM_HOME", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


def seed(server, **options):
    return SeedAnnotator("scripted", **{"base_url": server.url, "max_retries": 0, **options})


def spans(outcome):
    return [outcome.document.text[fact.start : fact.end] for fact in outcome.document.facts]


def tag(span, question="Which?"):
    return f'<FACT q="{question}" a="that">{span}</FACT>'


@pytest.mark.parametrize(
    ("text", "reply", "expected", "drops"),
    [
        ("She met Paris Hilton in Paris.", f"She met Paris Hilton in {tag('Paris')}.", ["in [Paris]."], {}),
        ("Paris, then Paris again.", f"Sure! Paris:\n```\nParis, then {tag('Paris')} again.\n```", ["n [Paris] a"], {}),
        ("Born in 1950.", f"<think>Born in {tag('1950')}?</think>{tag('Born')} in 1950.", ["[Born] in"], {}),
        ("Born in 1950.", f"You sent: Born in 1950.\nMarked: Born in {tag('1950')}.", ["in [1950]."], {}),
        ("It’s “The\n  Hill” – a hit.", "It's " + tag(' "The Hill" ') + "- a hit.", ["[“The\n  Hill”]"], {}),
        ("Big in the 1990s.", f"Big in the {tag('1990')}s.", ["[1990s]"], {}),
        ("她在北京出生。", f"她在{tag('北京')}出生。", ["在[北京]出"], {}),
        ("He was born in 1950 in Oslo.", f"He was born in {tag('1951')} in {tag('Oslo')}.", ["[Oslo]"], {DRIFTED: 1}),
        ("Born in 1950 in Oslo.", f'Born in <FACT q="When?" a="x">1950 in {tag("Oslo")}.', ["[Oslo]"], {BROKEN: 1}),
        ("Born in 1950 in Oslo.", f"Born in <FACT q=When>1950</FACT> in {tag('Oslo')}.", ["[Oslo]"], {BROKEN: 1}),
        ("Born in 1950 in Oslo.", f"Born in 1950</FACT> in {tag('Oslo')}.", ["[Oslo]"], {BROKEN: 1}),
        ("A lighthouse.", f"A {tag('light')}{tag('house')}.", ["[lighthouse]"], {BROKEN: 1}),
        ("so on " * 200, tag("so on " * 200), [], {TOO_LONG: 1}),
    ],
    ids=range(13),
)
def test_replies_are_aligned_by_offsets(text, reply, expected, drops):
    facts, dropped = align(text, reply)
    assert dropped == drops
    for fact, shown in zip(facts, expected, strict=True):
        assert shown in f"{text[: fact.start]}[{text[fact.start : fact.end]}]{text[fact.end :]}"


def test_the_prompts_example_obeys_the_prompt(server):
    text, reply = PROMPT.partition("An example piece:\n")[2].split("\n\nIts reply:\n")
    server.script = lambda request: reply
    (outcome,) = seed(server).annotate([Document("example", "", text)])
    assert to_tags(text, outcome.document.facts) == reply


PIECES = ["<FACT", "</FACT>", ' q="Q?" a="A">', tag("x"), "&lt;FACT", "</think>", "```", '"', "。", "\u0301", "\u200d"]
PIECES += [" ", " ", ". ", "\n\n", "Paris", "in", "1,5", "北京", "\u0600"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=60).map("".join)


def some_facts(data, text):
    found = units(text)
    picked = data.draw(st.sets(st.sampled_from(found), max_size=6)) if found else ()
    return [Fact(start, start + len(text[start:end].rstrip()), "Q?", "A") for start, end in sorted(picked)]


@seeded
@given(texts, st.data())
def test_any_reply_gives_slices_of_the_unchanged_text(text, data):
    found, done = [], 0
    for start, chunk in chunks(Sentences(text), 16):
        assert start >= done and text[start : (done := start + len(chunk))] == chunk
        facts = some_facts(data, chunk)
        reply = to_tags(chunk, facts)
        assert align(chunk, reply) == (facts, {})
        for at, length, piece in data.draw(
            st.lists(st.tuples(st.integers(0, len(reply)), st.integers(0, 9), st.sampled_from(PIECES)), max_size=3)
        ):
            reply = reply[:at] + piece + reply[at + length :]
        found += [(start + fact.start, start + fact.end) for fact in (align(chunk, reply) or [[]])[0]]
    starts = {start for start, _ in units(text)}
    ends = {start + len(text[start:end].rstrip()) for start, end in units(text)}
    assert all(start in starts and end in ends and 0 < end - start <= MAX_VALUE_CHARACTERS for start, end in found)
    assert all(one[1] <= other[0] for one, other in pairwise(found))


def test_any_text_passes_through_a_server_unchanged(server):
    annotator = seed(server, chunk_tokens=32)

    @settings(seeded, max_examples=25)
    @given(texts, texts, texts)
    def check(title, text, noise):
        server.script = lambda request: tag_years(request.chunk) + noise
        (outcome,) = annotator.annotate([Document("any", title, f"In 1950 {text}")])
        assert (outcome.document.title, outcome.document.text) == (title, f"In 1950 {text}")
        assert all(span and span == span.strip() for span in spans(outcome))

    check()


@pytest.mark.parametrize("piece", ["It rained all day. ", "Весь день шёл дождь. ", "整天都在下雨。", "no stop ", "雨"])
def test_chunks_cover_the_text_and_end_with_sentences(piece):
    text = piece * (8000 // len(piece))
    found = [chunk for _, chunk in chunks(Sentences(text), 512)]
    assert "".join(found).replace(" ", "") == text.replace(" ", "")
    assert all(chunk.endswith(piece.strip()[-1]) or piece == "no stop " for chunk in found)
    assert all(480 < estimate_tokens(chunk) <= 512 for chunk in found[:-1]) and estimate_tokens(found[-1]) <= 640


def test_a_document_is_one_conversation_with_a_bounded_history(server):
    (outcome,) = seed(server, chunk_tokens=16).annotate([LONG])
    assert spans(outcome) == YEARS and outcome.complete
    history = [message["content"] for message in server.requests[-1].body["messages"][1:-1]]
    sent = [server.requests[index].chunk for index in (0, 3, 4)]
    assert history == [part for chunk in sent for part in (chunk, tag_years(chunk))]


def test_titles_empty_documents_blobs_and_literal_tags(server):
    literal = Document("literal", "Notes of 1999", f"Write {tag('this')} since 2001.", metadata={"page": 1})
    blob = Document("blob", "", "A" * 50_000)
    outcomes = seed(server).annotate([Document("empty", "Title", ""), literal, Document("blank", "", " \n"), blob])
    assert [spans(outcome) for outcome in outcomes] == [[], ["2001"], [], []]
    assert all(outcome.complete and not outcome.drops for outcome in outcomes)
    assert outcomes[1].document.metadata == {"page": 1}
    (request,) = server.requests
    assert request.body["messages"][0]["content"].endswith("Notes of 1999") and "<FACT" not in request.chunk


def test_questions_that_leak_are_dropped(server):
    server.script = lambda request: (
        f"She was born in {tag('Oslo', 'Was she born in Oslo?')} in {tag('1950', 'When was the Bergen mayor born?')} "
        f"to {tag('farmers', 'Who raised Orlan in Oslo?')}. Orlan ran Bergen."
    )
    text = "She was born in Oslo in 1950 to farmers. Orlan ran Bergen."
    (outcome,) = seed(server).annotate([Document("leaks", "Tessa Orlan", text)])
    assert spans(outcome) == ["farmers"] and outcome.complete
    assert outcome.drops == {LEAKS_ANSWER: 1, LEAKS_LATER_TEXT: 1}


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (error(500, "Oops"), FAILED),
        (error(400, "The request exceeds the context size"), FAILED),
        (error(429, "Slow down"), FAILED),
        (Response(None), FAILED),
        (Response({"choices": "none"}), FAILED),
        (completion("late", delay=30), TIMED_OUT),
        (completion("The quartet went on a very long tour in", finish="length"), CUT_OFF),
        (completion(None, refusal="No."), REFUSED),
        (completion(None, finish="content_filter"), REFUSED),
        (error(400, "Filtered", "content_filter"), REFUSED),
        (completion(" "), EMPTY),
        (Response({"choices": []}), EMPTY),
        (completion("I cannot help with that."), NO_COPY),
        (completion("The quartet went"), NO_COPY),
    ],
)
def test_a_bad_reply_costs_one_chunk_and_only_that_is_asked_again(server, response, reason):
    server.script = lambda request: response if "1902" in request.chunk else None
    (outcome,) = seed(server, chunk_tokens=16, timeout=1 if reason == TIMED_OUT else 30).annotate([LONG])
    assert spans(outcome) == [year for year in YEARS if year != "1902"]
    assert outcome.drops == {reason: 1} and not outcome.complete
    server.script = None
    (outcome,) = seed(server, chunk_tokens=16).annotate([LONG])
    assert spans(outcome) == YEARS and outcome.complete and len(server.requests) == len(YEARS) + 1


def test_a_rate_limit_is_waited_out(server):
    server.script = lambda _: error(429, "Slow", headers={"Retry-After": "0.7"}) if len(server.requests) == 1 else None
    (outcome,) = seed(server, max_retries=1).annotate([SHORT])
    assert spans(outcome) == ["1988"] and server.requests[1].time - server.requests[0].time >= 0.7


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (error(401, f"Incorrect API key provided: {KEY}"), "rejects the key in OPENAI_API_KEY"),
        (Response([{"error": {"code": 400, "message": "API key not valid."}}], 400), "rejects the key"),
        (error(404, f"The model `scripted` does not exist for {KEY}"), "has no model 'scripted'"),
        (error(429, "You exceeded your current quota", "insufficient_quota"), "quota .* is used up"),
        (error(404, "Not Found"), "Check the URL"),
        (Response("<html>Welcome</html>"), "Check the URL"),
        (Response("<html>Not allowed</html>", 405), "Check the URL"),
        (Response({"status": "ok"}), "Check the URL"),
    ],
)
def test_a_wrong_setting_stops_at_once(server, response, message):
    server.script = lambda request: response
    with pytest.raises(CoLMLMError, match=message) as raised:
        seed(server, concurrency=2, max_retries=5).annotate(MANY)
    assert len(server.requests) <= 2
    assert KEY not in "".join(traceback.format_exception(raised.value)) and raised.value.__context__ is None


def test_failures_of_earlier_runs_do_not_add_up_to_a_stop(server):
    server.script = lambda request: error(400, "Too long.") if int(request.chunk[-5:-1]) % 3 == 0 else None
    for _ in range(2):
        outcomes = SeedAnnotator("m", base_url=server.url, concurrency=1).annotate(MANY)
        assert sum(not outcome.complete for outcome in outcomes) == 13


def test_a_long_pause_is_named_and_not_hammered_through(server):
    server.script = lambda request: error(429, "Slow down.", headers={"Retry-After": "150"})
    with pytest.raises(CoLMLMError, match="pause of 150 seconds"):
        SeedAnnotator("m", base_url=server.url, concurrency=1).annotate(MANY)
    assert len(server.requests) == 1


def test_a_reply_that_stops_short_is_no_copy():
    assert align(LONG.text, tag_years(LONG.text[:-40])) is None
    assert align(LONG.text, tag_years(LONG.text[:-1])) is not None


def test_an_unreachable_endpoint_stops_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        annotator = SeedAnnotator("scripted", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", max_retries=99)
        with pytest.raises(CoLMLMError, match="Cannot reach"):
            annotator.annotate(MANY)


def test_an_endpoint_that_dies_midway_ends_the_run(server):
    server.script = lambda request: error(503, "Down") if len(server.requests) > 3 else None
    annotator = seed(server, concurrency=1)
    with pytest.raises(CoLMLMError, match=r"10 requests in a row .* HTTP 503: Down"):
        annotator.annotate(MANY)
    assert len(server.requests) == 13 and annotator.estimate(MANY)["cached_requests"] == 3
    server.close()
    with pytest.raises(CoLMLMError, match="Cannot reach"):
        annotator.annotate(MANY)


def test_the_key_is_written_nowhere(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = lambda request: error(500, request.key) if "1902" in request.chunk else request.chunk + request.key
    annotator = seed(server, chunk_tokens=16)
    before = pickle.dumps(annotator)
    outcomes = annotator.annotate([LONG])
    assert server.requests[0].key == KEY and pickle.dumps(annotator) == before
    files = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert files and "HTTP 500" in caplog.text
    assert KEY not in repr([before, annotator.identity(), vars(annotator), outcomes, files, caplog.text])
    with pytest.raises(CoLMLMError, match="name of an environment variable") as raised:
        seed(server, api_key_env=KEY)
    assert KEY not in str(raised.value)


def test_a_local_server_needs_no_key_and_the_environment_names_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    annotator = SeedAnnotator("scripted", api_key_env="COLMLM_UNSET_KEY", request_options={"temperature": 0})
    assert spans(annotator.annotate([SHORT])[0]) == ["1988"]
    assert server.requests[0].key != KEY and server.requests[0].body["temperature"] == 0


def test_identity_has_what_decides_the_output(server):
    plain = seed(server).identity()
    secret = server.url.replace("//", "//user:secret@") + "/?key=secret"
    assert seed(server, base_url=secret, concurrency=1, token_budget=5, timeout=1).identity() == plain
    assert plain not in [seed(server, chunk_tokens=99).identity(), seed(server, request_options={"seed": 1}).identity()]


@pytest.mark.parametrize(
    "options",
    [{"base_url": "127.0.0.1:80"}, {"concurrency": 0}, {"token_budget": -1}, {"request_options": {"stream": True}}],
)
def test_bad_options_are_refused(server, options):
    with pytest.raises(CoLMLMError):
        seed(server, **options)


def test_a_missing_client_or_an_unusable_cache_is_explained(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(CoLMLMError, match="Cannot keep replies"):
        seed(server, cache_dir=tmp_path / "file").annotate([SHORT])
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(CoLMLMError, match=r"colmlm-hf\[annotate\]"):
        seed(server).annotate([SHORT])
    assert not server.requests


def test_documents_run_side_by_side_and_keep_their_order(server):
    together = threading.Barrier(4, timeout=20)
    server.script = lambda request: (together.wait(), None)[1]
    outcomes = seed(server, concurrency=4).annotate(MANY[:8])
    assert [spans(outcome) for outcome in outcomes] == [[document.id] for document in MANY[:8]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_nothing_is_paid_for_twice_by_threads_or_forks(server, tmp_path):
    server.script = lambda request: completion(tag_years(request.chunk), delay=0.2)
    annotator = seed(server)
    first, *others = annotator.annotate([SHORT] * 4)
    assert others == [first] * 3
    assert annotator.usage == Counter(requests=1, cached_requests=3, input_tokens=100, output_tokens=20)

    def child():
        assert annotator.usage.total() == 0 and annotator.annotate(MANY[:1])[0].complete

    forks = [multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(2)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join(30)
    assert [fork.exitcode for fork in forks] == [0, 0] and len(server.requests) == 2
    for path in tmp_path.rglob("*.json"):
        path.write_text('{"rep')
    assert pickle.loads(pickle.dumps(annotator)).annotate([SHORT]) == [first] and len(server.requests) == 3


@pytest.mark.parametrize("tokens", [(100, 20), (900, 3000), None])
def test_the_budget_holds_and_loses_nothing(server, tokens):
    server.script = lambda request: completion(tag_years(request.chunk), tokens=tokens, delay=0.01)
    budget = 2000 if tokens == (100, 20) else 10_000
    annotator = seed(server, token_budget=budget)
    outcomes = annotator.annotate(MANY)
    assert budget / 2 < annotator.usage["input_tokens"] + annotator.usage["output_tokens"] <= budget
    assert sum(outcome.complete for outcome in outcomes) == len(server.requests) < len(MANY)
    assert all(outcome.drops == {OVER_BUDGET: 1} for outcome in outcomes if not outcome.complete)
    assert seed(server, token_budget=0).annotate(MANY) == outcomes


def test_the_estimate_sends_and_writes_nothing(server, tmp_path):
    server.script = lambda request: completion(tag_years(request.chunk), tokens=None)
    annotator = seed(server, chunk_tokens=16)
    estimate = annotator.estimate([LONG, SHORT])
    assert estimate == annotator.estimate([LONG]) + annotator.estimate([SHORT])
    assert not server.requests and not list(tmp_path.iterdir())
    annotator.annotate([LONG, SHORT])
    assert dict(annotator.usage) == pytest.approx(dict(estimate), rel=0.25)
    assert annotator.estimate([LONG, SHORT]) == Counter(cached_requests=7)


def test_a_map_function_warns_of_failed_chunks(server, caplog):
    server.script = lambda request: completion("", finish="length") if "1902" in request.chunk else None
    columns = seed(server)({"text": ["Built in 1901.", "Built in 1902.", None]})
    assert [len(facts) for facts in columns["facts"]] == [1, 0, 0]
    assert "reply cut off: 1" in caplog.text


def test_ctrl_c_does_not_wait_for_replies(server):
    asked = threading.Event()
    server.script = lambda request: (asked.set(), completion("", delay=120))[1]
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from colmlm_hf.annotation.seed.annotator import SeedAnnotator;"
        f"SeedAnnotator('scripted', base_url='{server.url}')({{'text': ['One.', 'One.', 'Two.']}})"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=10)[1]
        finally:
            process.kill()


@pytest.fixture
def llama_server(tmp_path):
    program, model = shutil.which("llama-server"), os.environ.get("COLMLM_TEST_GGUF")
    if not program or not model or not Path(model).is_file():
        pytest.skip("needs llama-server on PATH, and a small chat model's GGUF file in COLMLM_TEST_GGUF")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    command += ["--threads", "1", "--ctx-size", "4096", "--parallel", "1"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 60
            while not all(words in log.read_text() for words in ("model loaded", "listening on")):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.slow
def test_a_real_server(llama_server, monkeypatch):
    """A tiny model labels badly, so this tests the protocol."""
    options = {"base_url": llama_server, "concurrency": 1, "request_options": {"max_tokens": 100, "temperature": 0}}
    documents = [SHORT, MANY[0], Document("mill", "", "The Harlow Mill was built by Edda Voss in 1822.")]
    annotator = SeedAnnotator("local", **options)
    outcomes = annotator.annotate(documents)
    print(outcomes, annotator.usage)
    assert [outcome.document.text for outcome in outcomes] == [document.text for document in documents]
    assert not any({FAILED, TIMED_OUT} & set(outcome.drops) for outcome in outcomes)
    assert annotator.usage["requests"] == 3 and annotator.usage["output_tokens"] > 0
    assert annotator.estimate(documents)["cached_requests"] == sum(outcome.complete for outcome in outcomes)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(CoLMLMError, match="rejects the key"):
        annotator.annotate([LONG])
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(CoLMLMError, match="Check the URL"):
        SeedAnnotator("local", base_url=f"{llama_server}/wrong").annotate([LONG])
