"""The Gradio page. Users' text is only ever put into components that show it as text."""

import html
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from colmlm_hf.app.answers import Piece, answered, continued, describe, guessed
from colmlm_hf.app.visitors import Visitors
from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import read_corpus
from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.loading import load_starter
from colmlm_hf.resources import DEMO_DOCUMENTS

logger = logging.getLogger(__name__)

_ASK, _CONTINUE = "Ask a question", "Continue a text"
_FACT, _CORRECTION = "fact", "correction"
_MOST_TOKENS = 128
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_INTRODUCTION = "# Co-LMLM\nA language model that looks its facts up. Click a highlighted fact to see its source."


@dataclass
class _Shown:
    """What one page has on it. It stays on the server, so a browser cannot name a fact that it was not shown."""

    mode: str = _ASK
    text: str = ""
    tokens: int = 32
    pieces: list[Piece] = field(default_factory=list)
    chosen: Record | None = None
    to_forget: list[Record] | None = None


@contextmanager
def _told() -> Iterator[None]:
    try:
        yield
    except CoLMLMError as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from None  # a message is shown as HTML


def _marked(pieces: list[Piece]) -> list[tuple[str, str | None]]:
    return [(text, (_CORRECTION if lookup.edited else _FACT) if lookup else None) for text, lookup in pieces]


class _Page:
    def __init__(self, visitors: Visitors, model: Any, tokenizer: Any, note: str, example: str) -> None:
        self.visitors, self.model, self.tokenizer = visitors, model, tokenizer
        with gr.Blocks(title="Co-LMLM", analytics_enabled=False, delete_cache=(600, 600)) as self.blocks:
            self._lay_out(note, example)
            self._connect()

    def _lay_out(self, note: str, example: str) -> None:
        self.shown = gr.State(_Shown())
        gr.Markdown(f"{_INTRODUCTION} {note}")
        with gr.Row():
            with gr.Column(scale=1, min_width=240):
                self.files = gr.File(label="Add documents", file_count="multiple", height=170, elem_id="files")
                self.contents = gr.Textbox(label="The base", interactive=False, lines=2, elem_id="contents")
            with gr.Column(scale=3):
                with gr.Row():
                    self.mode = gr.Radio([_ASK, _CONTINUE], value=_ASK, show_label=False, scale=2)
                    self.tokens = gr.Slider(1, _MOST_TOKENS, 32, step=1, label="Tokens to add", visible=False)
                self.text = gr.Textbox(example, label="Question or text", submit_btn="Go", elem_id="text")
                with gr.Row(equal_height=True):
                    colours = {_FACT: "green", _CORRECTION: "yellow"}
                    self.answer = gr.HighlightedText(label="With the base", color_map=colours, elem_id="answer")
                    self.guess = gr.HighlightedText(label="From the weights alone", elem_id="guess")
                with gr.Group(visible=False) as self.citation:
                    self.source = gr.Textbox(label="Source", interactive=False, lines=4, elem_id="source")
                    self.value = gr.Textbox(label="Value", elem_id="value")
                    with gr.Row():
                        self.correct, self.forget = gr.Button("Correct it"), gr.Button("Forget it")
                with gr.Group(visible=False) as self.confirming:
                    self.copies = gr.Textbox(label="To erase", interactive=False, lines=3, elem_id="copies")
                    with gr.Row():
                        self.erase, self.keep = gr.Button("Erase", variant="stop"), gr.Button("Keep")

    def _connect(self) -> None:
        private: dict[str, Any] = {"api_visibility": "private"}
        # One model serves everyone, so its jobs wait in one line.
        work = {**private, "concurrency_id": "model", "concurrency_limit": 2}
        panels = [self.citation, self.confirming]
        running = {"fn": self.run, "inputs": self.shown, "outputs": [self.answer, self.guess, *panels], **work}
        counting = {"fn": self.count, "outputs": self.contents, **private}
        self.blocks.load(**counting)
        self.blocks.unload(self.leave)
        self.mode.change(lambda mode: gr.update(visible=mode == _CONTINUE), self.mode, self.tokens, **private)
        self.files.upload(self.add, self.files, [self.files, self.contents], **work)
        self.text.submit(self.take, [self.shown, self.mode, self.text, self.tokens], **private).success(**running)
        self.answer.select(self.cite, self.shown, [*panels, self.source, self.value], **private)
        self.correct.click(self.edit, [self.shown, self.value], self.source, **work).success(**running)
        self.forget.click(self.preview, self.shown, [self.confirming, self.copies], **work)
        self.erase.click(self.wipe, self.shown, self.copies, **work).success(**running).then(**counting)
        self.keep.click(lambda: gr.update(visible=False), outputs=self.confirming, **private)

    def _base(self, request: gr.Request) -> KnowledgeBase:
        return self.visitors.base_of(str(request.session_hash))

    def count(self, request: gr.Request) -> str:
        with _told():
            info = self._base(request).info()
        return f"{info.facts:,} facts in {info.documents:,} documents."

    def leave(self, request: gr.Request) -> None:
        self.visitors.leave(str(request.session_hash))

    def add(self, files: list[str], request: gr.Request, bar: gr.Progress = gr.Progress()) -> tuple[None, str]:  # noqa: B008
        paths = [Path(file) for file in files]
        try:
            bar(0, "Reading")
            added = self.visitors.add_files(
                str(request.session_hash), paths, lambda done, total: bar(done / (total or 1), "Indexing")
            )
            said = f"Added {added.added_facts:,} facts." + " Forgotten ones were left out." * bool(added.held_out)
        except CoLMLMError as error:
            said = f"Nothing was added. {error}"
        finally:
            for path in paths:  # or Gradio would go on serving it
                path.unlink(missing_ok=True)
        return None, f"{self.count(request)}\n{said}"

    def take(self, shown: _Shown, mode: str, text: str, tokens: int) -> None:
        if not text.strip():
            raise gr.Error("Type a question, or the start of a text.", print_exception=False)
        shown.mode, shown.text, shown.tokens = mode, text.strip(), min(int(tokens), _MOST_TOKENS)

    def run(self, shown: _Shown, request: gr.Request) -> Iterator[tuple[Any, ...]]:
        closed, base = [gr.update(visible=False)] * 2, self._base(request)
        shown.chosen = shown.to_forget = None
        with _told():
            if shown.mode == _ASK:
                answers = iter([answered(self.model, shown.text, base)])
                guesses = guessed(self.model, self.tokenizer, shown.text)
            else:
                answers = continued(self.model, self.tokenizer, shown.text, shown.tokens, base)
                guesses = continued(self.model, self.tokenizer, shown.text, shown.tokens)
            for shown.pieces in answers:
                yield _marked(shown.pieces), [], *closed
            for guess in guesses:
                yield gr.skip(), _marked(guess), gr.skip(), gr.skip()

    def cite(self, shown: _Shown, clicked: gr.SelectData) -> tuple[Any, ...]:
        lookup = shown.pieces[clicked.index].lookup if clicked.index in range(len(shown.pieces)) else None
        if lookup is None:
            return (gr.skip(),) * 4
        shown.chosen, shown.to_forget = lookup, None
        return gr.update(visible=True), gr.update(visible=False), describe(lookup), lookup.value.strip()

    def _chosen(self, shown: _Shown) -> Record:
        if shown.chosen is None:
            raise CoLMLMError("Click a highlighted fact first.")
        return shown.chosen

    def edit(self, shown: _Shown, value: str, request: gr.Request) -> str:
        with _told():
            self._base(request).edit(self._chosen(shown).fact_id, value)
        return ""

    def _forget(self, shown: _Shown, request: gr.Request, confirm: Any) -> Record:
        """Every copy that is said of the subject: that of the question, or else of the fact's document."""
        fact, base = self._chosen(shown), self._base(request)
        if base.manifest.imported or not (shown.mode == _ASK or fact.title):
            return Record(confirmed=False)
        if shown.mode == _ASK:
            return base.forget(shown.text, values=[fact.value], confirm=confirm)
        return base.forget(subject=fact.title, values=[fact.value], confirm=confirm)

    def preview(self, shown: _Shown, request: gr.Request) -> tuple[Any, str]:
        found: list[Record] = []
        with _told():
            self._forget(shown, request, found.append)
            fact = self._chosen(shown)
        shown.to_forget = copies = found[0].copies if found else []
        lines = [f'{copy.text}: "{copy.sentence}" ({copy.document_id})' for copy in copies]
        lines += [f"The same in the title, id or metadata of {name}" for name in (found[0].labels if found else ())]
        lines = lines or [f"{fact.value.strip()}, in this one place. No other copies could be looked for."]
        return gr.update(visible=True), "\n".join(lines)

    def wipe(self, shown: _Shown, request: gr.Request) -> str:
        with _told():
            if shown.to_forget is None:
                raise CoLMLMError("Click Forget it first.")
            if not shown.to_forget:
                self._base(request).delete(self._chosen(shown).fact_id)
            elif not self._forget(shown, request, lambda found: found.copies == shown.to_forget).confirmed:
                raise CoLMLMError("The base has changed since that list was made. Click Forget it again.")
        return ""


def launch(
    knowledge_base: Any = None,
    *,
    model: Any = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    separate_visitors: bool = False,
) -> None:
    """Serve the page until interrupted.

    Args:
        knowledge_base: A `KnowledgeBase`, its folder or its Hub id; by default a temporary one of the demo's documents.
        model: By default the base's own, or the starter.
        separate_visitors: Keep each visitor's uploads and edits to them, and leave the base as it is.
    """
    with tempfile.TemporaryDirectory(prefix="colmlm-app-") as scratch:
        base, example, note = knowledge_base, "", "Changes are stored in the base."
        if base is None:
            model = load_starter("auto", "auto")[0] if model is None else model
            base = KnowledgeBase.create(scratch, model, model._own_tokenizer())
            base.add_documents(read_corpus(DEMO_DOCUMENTS))
            example, note = "Who designed the Brennick Viaduct?", "Nothing is kept after the program ends."
        elif not hasattr(base, "manifest"):
            base = KnowledgeBase.from_pretrained(base)
        base._model = model = base.load_model("auto", "auto")[0] if model is None else model
        base._encoder().threshold()  # refuses another model now, and not at the first question
        if separate_visitors:
            note = "Your uploads and edits are your own, and last until you close or reload this page."
        elif host not in _LOOPBACK:
            logger.warning(f"Whoever reaches {host} can read and change the base. See --separate-visitors.")
        page = _Page(Visitors(base, model, separate_visitors), model, base.tokenizer, note, example)
        fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # none from Google
        try:
            page.blocks.launch(
                server_name=host,
                server_port=port,
                share=False,
                ssr_mode=False,
                enable_monitoring=False,
                max_file_size="20mb" if separate_visitors else None,
                footer_links=[],
                css="#answer *, #guess * { word-break: normal; overflow-wrap: anywhere; }",
                theme=gr.themes.Default(**fonts),
            )
        except OSError as error:
            raise CoLMLMError(f"Cannot listen on {host}: {first_line(error)[:80]}. Give another --port.") from error
