"""The commands, and the one place where an error becomes a message."""

import sys
from collections.abc import Sequence

import typer

from colmlm_hf.cli import answering, demo, indexing, kb, models
from colmlm_hf.errors import CoLMLMError

app = typer.Typer(
    help="Co-LMLM: a language model that looks its facts up in your documents, and cites them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, indexing.index, answering.ask, answering.generate, models.export, models.env):
    app.command()(command)
app.add_typer(kb.app, name="kb")


def main(argv: Sequence[str] | None = None) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack some of a document's characters
    try:
        app(argv, prog_name="colmlm")
    except CoLMLMError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        sys.exit(1)
