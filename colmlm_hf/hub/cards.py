"""A repository's README, from its template in `hub_cards/`.

A *provenance* is what a model or an annotator records for its card. All of it is optional: `base_model`, `datasets`
(Hub ids), `license`, `summary`, `limits` (sentences) and `results` (each with `dataset`, `metric` and `value`).
"""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import yaml
from huggingface_hub import RepoCard
from huggingface_hub.repocard_data import EvalResult, eval_results_to_model_index
from jinja2 import Environment, StrictUndefined

from colmlm_hf.hub.upload import Repo
from colmlm_hf.resources import shipped

logger = logging.getLogger(__name__)

CARD = "README.md"
_OURS = "<!-- colmlm-hf wrote this card, and the next push replaces it. Remove this line to keep your changes. -->"


def as_text(value: Any) -> str:
    """For a line of Markdown, in which it must not become a link, a tag or another cell."""
    return re.sub(r"[\\`*_\[\]<>|&]", lambda match: f"&#{ord(match[0])};", " ".join(str(value).split()))


def _as_literal(value: Any) -> str:
    """For Python in a code fence, which it must not end."""
    return "None" if value is None else json.dumps(value, ensure_ascii=False).replace("`", r"\x60")


def render(template: str, **values: Any) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(text=as_text, literal=_as_literal)
    return environment.from_string(shipped(f"hub_cards/{template}").read_text(encoding="utf-8")).render(values)


def _model_index(repo: Repo, task: str, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def slug(name: str) -> str:
        return re.sub(r"\W+", "-", name.lower()).strip("-")

    entries = [
        EvalResult(
            task, slug(one["dataset"]), one["dataset"], slug(one["metric"]), one["value"], metric_name=one["metric"]
        )
        for one in results
    ]
    return eval_results_to_model_index(repo.id.partition("/")[2], entries)


def card(repo: Repo, metadata: Mapping[str, Any], provenance: Mapping[str, Any], **values: Any) -> dict[str, bytes]:
    """The card as a file to upload; none if the repository has one that a person wrote."""
    earlier = (repo.read(CARD) or b"").decode(errors="replace")
    try:
        before = RepoCard(earlier, ignore_metadata_errors=True) if earlier else None
        by_hand, licence = (
            bool(before and before.text.strip() and _OURS not in earlier),
            before and before.data.get("license"),
        )
    except (ValueError, yaml.YAMLError):
        by_hand, licence = True, None
    if by_hand:
        logger.warning(f"{repo.id} keeps its own {CARD}, and its licence. Delete that file to have a card written.")
        return {}
    results = provenance.get("results") or []
    fields = {
        "license": repo.options.license or licence or provenance.get("license") or "unknown",
        **{name: provenance[name] for name in ("base_model", "datasets") if provenance.get(name)},
        "tags": ["colmlm"],
        **metadata,
    }
    if results:
        fields["model-index"] = _model_index(repo, metadata["pipeline_tag"], results)
    about = {"summary": None, "limits": [], "base_model": None, **provenance, "results": results}
    parts = {name: render(f"parts/{name}.md", **about) for name in ("results", "limits")}
    name = repo.kind.lower().replace(" ", "_").replace("knowledge_base", "index")
    text = render(
        f"{name}.md",
        **about | parts,
        repo_id=repo.id,
        url=repo.url,
        endpoint=repo.endpoint,
        revision=repo.options.revision,
        **values,
    )
    return {CARD: f"---\n{yaml.safe_dump(fields, sort_keys=False)}---\n\n{text}\n{_OURS}\n".encode()}
