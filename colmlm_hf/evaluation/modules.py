"""The metrics as `evaluate` modules: loading those in `metrics/`, and publishing one as a Space."""

import ast
import html
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.upload import PushOptions, Repo, Upload
from colmlm_hf.resources import METRICS, shipped

_RULES = "colmlm_rules"


def _script(name: str) -> Path:
    if name not in METRICS:
        raise CoLMLMError(f"There is no metric {name!r}. Choose among: {', '.join(METRICS)}.")
    return shipped(f"metrics/{name}/{name}.py")


def load_metric(name: str, **options: Any) -> Any:
    """One of the package's `evaluate` modules. `options` are those of `evaluate.load`."""
    import evaluate

    return evaluate.load(str(_script(name)), **options)


def push_metric(name: str, repo_id: str, **options: Any) -> Upload:
    """With a copy of the scoring rules, so that it loads without this package."""
    source = _script(name).read_text(encoding="utf-8")
    repo = Repo("metric", repo_id, PushOptions.of(options))
    stem = repo.id.partition("/")[2]  # evaluate imports the file that is named after the repository
    if "." in stem or stem == _RULES:
        raise CoLMLMError(f"evaluate cannot import a module named {stem!r}. Give another name, with no dot.")
    if repo.has("requirements.txt") and not repo.has(f"{_RULES}.py"):
        raise CoLMLMError(f"{repo.id} holds another Space. Give the metric a repository of its own.")
    tree = ast.parse(source)
    about = ast.get_docstring(tree) or ""
    example = next(ast.literal_eval(node.value) for node in tree.body if isinstance(node, ast.Assign))
    files = {
        f"{stem}.py": source.replace("from colmlm_hf.evaluation.metrics ", f"from .{_RULES} "),
        f"{_RULES}.py": Path(__file__).with_name("metrics.py").read_text(encoding="utf-8"),
        "requirements.txt": "evaluate>=0.4.6\ndatasets>=4\nscipy\n",
        "index.html": f"<!doctype html><title>{name}</title><p>An evaluate module. {html.escape(about)}\n",
    }
    metadata = {"title": f"Co-LMLM {name}", "sdk": "static", "tags": ["colmlm", "evaluate", "metric"]}
    described = card(repo, metadata, {"license": "apache-2.0"}, about=about, example=example)
    return repo.commit({**{path: text.encode() for path, text in files.items()}, **described})
