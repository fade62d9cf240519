"""`colmlm eval` and `colmlm report`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from colmlm_hf.cli.answering import LookupMode
from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    EncodingOption,
    JsonOption,
    LayerOption,
    NprobeOption,
    PresetOption,
    SpansOption,
    ThresholdOption,
    check_preset,
    load,
    open_base,
    quiet_loading,
    refuse,
)
from colmlm_hf.cli.output import emit, progress_bar, show, working
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.options import Options
from colmlm_hf.evaluation.runs import processes
from colmlm_hf.evaluation.tasks import TASKS, equip, evaluate, read_tasks


def _in(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **limits)


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CoLMLMError(f'That needs {error.name}. Run: pip install "colmlm-hf[eval]"') from None


def _numbers(text: str | None, kind: Callable[[str], Any], flag: str) -> tuple[Any, ...] | None:
    try:
        return None if text is None else tuple(dict.fromkeys(map(kind, text.split(","))))
    except ValueError:
        raise CoLMLMError(f"{flag} is {text!r}. Give numbers with commas between them.") from None


def _number(value: Any) -> str:
    return "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _describe(result: dict[str, Any]) -> str:
    data, width = result["settings"]["data"], max(map(len, result["metrics"]))
    lines = [f"{result['task']}: {result['n']} of {data['rows']} examples in {data['name']}"]
    for name, value in result["metrics"].items():
        bounds = result["intervals"].get(name)
        lines.append(f"  {name:<{width}}  {_number(value)}" + (" ({:.4g} to {:.4g})".format(*bounds) if bounds else ""))
    for point in (result["details"] or {}).get("sweep", ()):
        figures = ", ".join(f"{name} {_number(value)}" for name, value in point["metrics"].items())
        lines.append(f"  at threshold {point['threshold']:g}: {figures}")
    return "\n".join([*lines, f"  saved in {result['folder']}"])


def eval_command(
    tasks: Annotated[list[str], typer.Argument(help=f"{', '.join(TASKS)}.")],
    model: Annotated[
        str | None, typer.Option(help="A Co-LMLM or a plain causal LM. By default the base's own, else the starter.")
    ] = None,
    kb: Annotated[str | None, typer.Option("--kb", help="A folder or a Hub id. Without one, lookups are off.")] = None,
    data: Annotated[str | None, _in("Data", "A file, a folder of sets, or a Hub id, in place of the paper's.")] = None,
    subset: Annotated[str | None, _in("Data", "Of a Hub data set.")] = None,
    split: Annotated[str | None, _in("Data", "Of a Hub data set.")] = None,
    limit: Annotated[int | None, _in("Data", "A random sample of this many examples of each set.", min=1)] = None,
    seed: Annotated[int, _in("Data", "Of that sample, and of fine-tuning.", min=0, max=2**32 - 1)] = 0,
    encoding: EncodingOption = None,
    lookup: Annotated[LookupMode | None, _in("Conditions", "force: also before the first token. off: never.")] = None,
    rag: Annotated[str | None, _in("Conditions", "Put BM25's passages from this corpus or base in the prompt.")] = None,
    rag_instruction: Annotated[str | None, _in("Conditions", "The line before the passages.")] = None,
    sweep: Annotated[str | None, _in("Conditions", "More thresholds to score at, such as 0.4,0.5,0.6.")] = None,
    max_new_tokens: Annotated[int | None, _in("Conditions", "By default the task's own length.", min=1)] = None,
    retrieval_threshold: ThresholdOption = None,
    preset: PresetOption = None,
    spans: SpansOption = None,
    questions: Annotated[
        str | None, _in("Tasks", 'The question generator for tofu, and for the paraphrases in perplexity; or "none".')
    ] = None,
    max_length: Annotated[
        int | None, _in("Tasks", "perplexity: the text's own tokens in a window; 2,048.", min=8)
    ] = None,
    mask_control_tokens: Annotated[
        bool | None, _in("Tasks", "perplexity: leave them out of the text's distribution.", "--mask-control-tokens")
    ] = None,
    templates: Annotated[
        bool | None, _in("Tasks", "trex: prompt with the relations' templates.", "--templates")
    ] = None,
    audit: Annotated[str | None, _in("Tasks", "deletion: trex (default), popqa or triviaqa.")] = None,
    evidence: Annotated[str | None, _in("Tasks", "factscore: documents titled after the people.")] = None,
    seeds: Annotated[str | None, _in("Tasks", "nlu's exemplars and tofu's NPO, such as 0,1,2.")] = None,
    judge: Annotated[str | None, _in("Judge", "The model's name at the endpoint.")] = None,
    judge_url: Annotated[str | None, _in("Judge", "By default OPENAI_BASE_URL, else OpenAI's.")] = None,
    judge_key_env: Annotated[str | None, _in("Judge", "The variable with the key; OPENAI_API_KEY.")] = None,
    judge_concurrency: Annotated[int | None, _in("Judge", "Requests at once; 8.", min=1)] = None,
    judge_options: Annotated[str | None, _in("Judge", 'JSON for each request, over {"temperature": 0}.')] = None,
    judge_prompt: Annotated[
        Path | None, _in("Judge", "simpleqa: a file with a prompt to use in place of ours.")
    ] = None,
    epochs: Annotated[int | None, _in("TOFU", "Of fine-tuning; 10.", min=1)] = None,
    learning_rate: Annotated[float | None, _in("TOFU", "Of fine-tuning; 3e-5.")] = None,
    train_batch_size: Annotated[int | None, _in("TOFU", "Of fine-tuning; 32.", min=1)] = None,
    retain_authors: Annotated[int | None, _in("TOFU", "How many are trained on; all 190.", min=1)] = None,
    npo_epochs: Annotated[int | None, _in("TOFU", "8.", min=1)] = None,
    points: Annotated[int | None, _in("TOFU", "How often to measure while unlearning; 8.", min=1)] = None,
    out: Annotated[Path, typer.Option(help="Each run gets a folder in this one.")] = Path("runs/eval"),
    name: Annotated[str | None, typer.Option(help="The model's name in reports.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples at once, on each device.")] = 32,
    nprobe: NprobeOption = None,
    layer: LayerOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Run the paper's measurements. The same command again carries on where it stopped."""
    given = {key: value for key, value in locals().items() if key in {field.name for field in fields(Options)}}
    given |= {"sweep": _numbers(sweep, float, "--sweep"), "seeds": _numbers(seeds, int, "--seeds")}
    given |= {"lookup": lookup and str(lookup), "preset": preset and str(preset)}
    base = None if kb is None else open_base(kb, layer, nprobe=nprobe)
    if base is None:
        refuse("without --kb", layer=layer, nprobe=nprobe)
    else:
        check_preset(base, preset)
    with _needing_extra():
        from colmlm_hf.evaluation.system import System, load_any

        with working("Reading the data"):
            chosen = read_tasks(tasks, Options(**given))
        team = processes(device == Device.cpu)
        place = str(team.device if team.num_processes > 1 else device)
        if model is None:
            loaded = load(None, place, dtype, base)
        else:
            with working("Loading the model"):
                quiet_loading()
                loaded = load_any(model, place, str(dtype))
        system = equip(System(*loaded), base, chosen)
        if base is not None:
            base._model = system.model
        own = "starter" if base is None or base.manifest.starter else str(base.manifest.model)
        flags = {"model": model, "kb": kb, "layer": layer, "nprobe": nprobe, "name": name}
        flags["dtype"] = None if dtype == Dtype.auto else dtype
        for result in evaluate(chosen, system, name or model or own, flags, out.expanduser(), team, progress_bar):
            emit(result, as_json, _describe)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Runs of `colmlm eval`, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder for README.md and the plots.")] = Path("runs/report"),
    paper: Annotated[bool, typer.Option("--paper", help="Add the paper's own figures, marked as such.")] = False,
) -> None:
    """Write the paper's tables and figures from runs, with confidence intervals."""
    with _needing_extra():
        from colmlm_hf.evaluation.report.page import write_report

    show(str(write_report(runs, out.expanduser(), paper)))
