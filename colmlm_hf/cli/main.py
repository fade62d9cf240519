"""The commands, and the one place where an error becomes a message."""

import sys
from collections.abc import Sequence

import typer

from colmlm_hf.cli import (
    annotating,
    answering,
    care,
    demo,
    evaluating,
    forgetting,
    indexing,
    kb,
    models,
    page,
    publishing,
    training,
)
from colmlm_hf.cli.output import show
from colmlm_hf.errors import CoLMLMError

app = typer.Typer(
    help="Co-LMLM: a language model that looks its facts up in your documents, and cites them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    indexing.index,
    answering.ask,
    answering.generate,
    forgetting.forget,
    annotating.annotate,
    evaluating.report,
    models.export,
    publishing.push,
    page.app,
    models.env,
):
    app.command()(command)
app.command("eval")(evaluating.eval_command)
app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    training.train
)

kb_app = typer.Typer(help="Look into a knowledge base, change its facts, and look after it.", no_args_is_help=True)
app.add_typer(kb_app, name="kb")
kb_app.command("list")(kb.list_facts)
kb_app.command("import")(care.import_index)
kb_app.command(context_settings={"ignore_unknown_options": True})(kb.edit)  # so that a value may be "-5 °C"
for job in (kb.add, kb.delete, kb.search, kb.info, forgetting.audit, care.verify, care.compact, care.rekey, care.merge):
    kb_app.command()(job)


def main(argv: Sequence[str] | None = None) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack some of a document's characters
    try:
        app(argv, prog_name="colmlm")
    except CoLMLMError as error:
        show("\n".join(f"error: {line}" for line in str(error).split("\n")), sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        sys.exit(1)
