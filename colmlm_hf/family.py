"""Publishing the starter with all that belongs to it: the `main` of `hub_cards/publish_family.py`."""

import argparse
import importlib.metadata
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colmlm_hf import KnowledgeBase, QuestionGenerator, SpanAnnotator, load_starter
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.modules import push_metric
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.upload import PushOptions, Repo, Upload
from colmlm_hf.indexing.readers import read_corpus
from colmlm_hf.modeling.publishing import EXAMPLE_QUESTION
from colmlm_hf.pipeline.corpus_files import corpus_row, write_rows
from colmlm_hf.pipeline.publishing import push_corpus
from colmlm_hf.resources import DEMO_DOCUMENTS, METRICS, shipped

_NAMES = {
    "model": "colmlm-starter",
    "knowledge base": "colmlm-starter-index",
    "corpus": "colmlm-demo-corpus",
    "span annotator": "colmlm-span-annotator",
    "question generator": "colmlm-question-generator",
    "Space": "colmlm-app",
}
_METRICS = {name: f"colmlm-{name.replace('_', '-')}" for name in METRICS}
_CORPUS = {"summary": "The documents are invented, and were labelled by colmlm-hf's bundled annotators."}
_SPACE_PROGRAM = """from colmlm_hf.app import launch

launch({index}, host="0.0.0.0", separate_visitors=True)
"""


def build_wheel(folder: Path) -> Path:
    """The notebook and the Space install the package from this file, which is published beside the model."""
    root = shipped("pyproject.toml").parent
    if not (root / "pyproject.toml").is_file():
        raise CoLMLMError(
            "The family is published from a clone of the repository. Run hub_cards/publish_family.py there."
        )
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(folder)]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise CoLMLMError(f'Cannot build the wheel: {done.stderr.strip()[-200:]}. Run: pip install ".[all]"')
    return next(folder.glob("*.whl"))


def _push_space(repo: Repo, model: str, index: str, package: str) -> Upload:
    metadata = {"title": "Co-LMLM", "sdk": "gradio", "sdk_version": importlib.metadata.version("gradio")}
    more = {"python_version": "3.11", "app_file": "app.py", "models": [model, index]}
    files = {
        "app.py": _SPACE_PROGRAM.format(index=json.dumps(index)),
        "requirements.txt": f"colmlm-hf[app] @ {package}\n",
    }
    described = card(repo, metadata | more, {}, model=model, index=index)
    return repo.commit({**{name: text.encode() for name, text in files.items()}, **described})


def publish_family(namespace: str, **options: Any) -> Iterator[Upload]:
    options = {"license": "apache-2.0", **options}
    # All are looked at first, so that a name which is taken stops the job before anything is uploaded.
    repos = {kind: Repo(kind, f"{namespace}/{name}", PushOptions.of(options)) for kind, name in _NAMES.items()}
    for name, own in _METRICS.items():
        push_metric(name, f"{namespace}/{own}", **{**options, "dry_run": True})
    model_id, index_id = repos["model"].id, repos["knowledge base"].id
    with tempfile.TemporaryDirectory() as scratch:
        folder, documents = Path(scratch), read_corpus(DEMO_DOCUMENTS)
        wheel, (model, tokenizer) = build_wheel(folder), load_starter()
        base = KnowledgeBase.create(folder / "index", model, tokenizer)
        base.add_documents(documents)
        annotators = SpanAnnotator(), QuestionGenerator()
        for annotator in annotators:
            documents = [outcome.document for outcome in annotator.annotate(documents)]
        write_rows(folder / "corpus.jsonl", "jsonl", (corpus_row(one, markup=False) for one in documents), markup=False)

        yield (pushed := model.push_to_hub(model_id, index=index_id, wheel=wheel, **options))
        link = {"model": model_id, "model_revision": pushed.commit} if pushed.commit else {}
        yield base.push_to_hub(index_id, question=EXAMPLE_QUESTION, **link, **options)
        yield push_corpus(folder / "corpus.jsonl", repos["corpus"].id, _CORPUS, **options)
        for annotator in annotators:
            yield annotator.push_to_hub(repos[annotator.kind].id, **options)
        yield _push_space(repos["Space"], model_id, index_id, repos["model"].file_url(wheel.name))
        for name, own in _METRICS.items():
            yield push_metric(name, f"{namespace}/{own}", **options)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Publish the starter, its index, a corpus, both annotators, the Space and the metrics."
    )
    parser.add_argument("namespace", help="A user or an organisation on the Hub.")
    parser.add_argument("--private", action="store_true", help="The Space cannot start until the model is public.")
    parser.add_argument("--dry-run", action="store_true", help="Make everything, and upload nothing.")
    args = parser.parse_args(argv)
    try:
        for upload in publish_family(args.namespace, private=args.private or None, dry_run=args.dry_run):
            verb = "would upload" if args.dry_run else "uploaded"
            print(f"{upload.url}: {verb} {len(upload.uploaded)} files of the {upload.kind}", flush=True)
    except CoLMLMError as error:
        sys.exit(f"error: {error}")
