"""`colmlm ask` and `colmlm generate`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from colmlm_hf.cli.options import (
    BatchSizeOption,
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    EncodingOption,
    InputOption,
    JsonOption,
    KbOption,
    LayerOption,
    ModelOption,
    NprobeOption,
    PresetOption,
    ThresholdOption,
    TopKOption,
    check_preset,
    items_of,
    load,
    open_base,
    refuse,
    threshold_of,
)
from colmlm_hf.cli.output import describe_answer, describe_completion, emit, progress_bar, show, working
from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.indexing.readers import read_object
from colmlm_hf.knowledge.records import Record
from colmlm_hf.resources import find_preset


class LookupMode(StrEnum):
    auto = "auto"
    force = "force"
    off = "off"


class Runner(StrEnum):
    torch = "torch"
    llama_cpp = "llama.cpp"


RunnerOption = Annotated[
    Runner | None,
    typer.Option("--engine", help="torch, unless --model is a GGUF folder. llama.cpp is faster on a CPU."),
]


def _load(model: str | None, engine: Runner | None, device: Device, dtype: Dtype, base: Any) -> tuple[Any, Any]:
    from colmlm_hf.modeling.saving import is_gguf

    exported = model is not None and is_gguf(model)
    if engine == Runner.torch and exported:
        raise CoLMLMError(f"{model} is a GGUF folder, which only llama.cpp runs. Leave --engine out.")
    if engine != Runner.llama_cpp and not exported:
        return load(model, device, dtype, base)
    refuse("to llama.cpp, which runs at 8 bits on the CPU", device=device not in ("auto", "cpu"), dtype=dtype != "auto")

    from colmlm_hf.native.folder import need
    from colmlm_hf.native.model import converted, load_gguf

    need("llama_cpp")
    if model and exported:
        return load_gguf(model)
    loaded = load(model, "cpu", "float32", base)
    if base is not None:
        base._model = None  # so that its memory is freed
    with working("Converting the model. `colmlm export --gguf` does this once for all"):
        return converted(*loaded)


def _answer_typed(answer: Callable[[str], None]) -> None:
    failed = False
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that one line is refused, and not all
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` a history and line editing)
    if at_terminal := sys.stdin.isatty():
        show("Ask a question. Ctrl-D or Ctrl-C leaves.", sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := input("? " if at_terminal and sys.stdout.isatty() else "").strip():
                try:
                    answer(question)
                except CoLMLMError as error:
                    show(f"error: {error}", sys.stderr)
                    failed = True
    raise typer.Exit(int(failed and not at_terminal))


def _emit_all(results: Iterable[Record], total: int, as_json: bool, describe: Callable[[Any], str]) -> None:
    with progress_bar("Answering", wanted=total > 1) as progress:
        progress(0, total)
        for done, result in enumerate(results, 1):
            emit(result, as_json, describe)
            progress(done, total)


def _decoding_preset(name: str) -> dict[str, Any]:
    from transformers import GenerationConfig

    options = read_object(find_preset("generation/presets", name, ".json"))
    known = {*GenerationConfig().to_dict(), "lookup", "retrieval_threshold", "retrieval_top_k"}
    if unusable := [key for key in options if key not in known - {"num_return_sequences", "return_dict_in_generate"}]:
        raise CoLMLMError(f"{name} sets {unusable}, which this command cannot use. Give fields of a GenerationConfig.")
    return options


def ask(
    kb: KbOption,
    question: Annotated[str | None, typer.Argument(help="What to ask. Leave it out to ask one after another.")] = None,
    input_file: InputOption = None,
    encoding: EncodingOption = None,
    model: ModelOption = None,
    retrieval_threshold: ThresholdOption = None,
    retrieval_top_k: TopKOption = None,
    preset: PresetOption = None,
    nprobe: NprobeOption = None,
    layer: LayerOption = None,
    batch_size: BatchSizeOption = 64,
    engine: RunnerOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Answer a question with one fact and its citation, or say that the base has none."""
    typed = question is None and input_file is None and encoding is None
    questions = [] if typed else items_of(question, input_file, "question", encoding)
    base = open_base(kb, layer, nprobe=nprobe)
    check_preset(base, preset)
    base._check_not_empty()
    colmlm, _ = _load(model, engine, device, dtype, base)
    threshold = threshold_of(retrieval_threshold, preset)
    answer = partial(colmlm.ask, knowledge_base=base, retrieval_threshold=threshold, retrieval_top_k=retrieval_top_k)
    if typed:
        answer([])  # a wrong model or threshold ends the command, and a bad question does not
        return _answer_typed(lambda one: emit(answer(one), as_json, describe_answer))
    batches = (questions[first : first + batch_size] for first in range(0, len(questions), batch_size))
    answers = (result for batch in batches for result in answer(batch))
    describe = describe_answer if question else lambda result: f"{result.question}\n  {describe_answer(result)}"
    _emit_all(answers, len(questions), as_json, describe)


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    kb: Annotated[str | None, typer.Option("--kb", help="A folder or a Hub id. Not needed with --lookup off.")] = None,
    input_file: InputOption = None,
    encoding: EncodingOption = None,
    model: ModelOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Visible tokens only; 32 by default.")] = None,
    lookup: Annotated[
        LookupMode | None,
        typer.Option(help="auto (default): when the model asks. force: also at the start. off: never."),
    ] = None,
    decoding: Annotated[
        str, typer.Option(help="A decoding preset (default, forced-lookup, no-knowledge-base), or a file like one.")
    ] = "default",
    retrieval_threshold: ThresholdOption = None,
    retrieval_top_k: TopKOption = None,
    preset: PresetOption = None,
    nprobe: NprobeOption = None,
    layer: LayerOption = None,
    batch_size: BatchSizeOption = 64,
    engine: RunnerOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Continue a text, and cite the facts that were looked up on the way."""
    prompts = items_of(prompt, input_file, "prompt", encoding)
    options = {**_decoding_preset("default"), **_decoding_preset(decoding)}
    given = {"lookup": lookup and str(lookup), "max_new_tokens": max_new_tokens, "retrieval_top_k": retrieval_top_k}
    options.update({name: value for name, value in given.items() if value is not None})
    base = None if kb is None else open_base(kb, layer, nprobe=nprobe)
    if base is not None:
        check_preset(base, preset)
    elif layer or nprobe:
        raise CoLMLMError("--layer and --nprobe are for a knowledge base. Give one with --kb.")
    if options.get("lookup") != "off":
        if base is None:
            raise CoLMLMError("Give a knowledge base with --kb, or generate without one with --lookup off.")
        base._check_not_empty()
    colmlm, tokenizer = _load(model, engine, device, dtype, base)
    if (threshold := threshold_of(retrieval_threshold, preset)) is not None:
        options["retrieval_threshold"] = threshold

    from colmlm_hf.generation.completion import complete

    results = complete(colmlm, tokenizer, prompts, batch_size, knowledge_base=base, **options)
    try:
        _emit_all(results, len(prompts), as_json, describe_completion)
    except (TypeError, ValueError) as error:  # transformers checks an option's value only when it comes to use it
        if isinstance(error, CoLMLMError) or decoding == "default":
            raise
        raise CoLMLMError(f"Cannot decode with {decoding}: {first_line(error)}. Correct that file.") from error
