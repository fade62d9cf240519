"""`colmlm export` and `colmlm env`."""

import platform
from pathlib import Path
from typing import Annotated

import typer

from colmlm_hf import __version__
from colmlm_hf.cli.options import JsonOption, load
from colmlm_hf.cli.output import describe_fields, emit, working
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.knowledge.backend import gpu_count, load_faiss


def export(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    model: Annotated[str | None, typer.Option("--model", help="A folder or Hub id. By default the starter.")] = None,
    kb: Annotated[str | None, typer.Option("--kb", help="Export the model that made this base.")] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="Write it at 8 bits, for --engine llama.cpp.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a model folder that transformers loads with trust_remote_code=True, without this package."""
    if model and kb:
        raise CoLMLMError("Give --model or --kb, not both.")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise CoLMLMError(f"{out} already exists and is not an empty folder. Choose another.")
    # transformers loads in the saved precision by default, and fp32 is the one that no processor is slow at.
    colmlm, tokenizer = load(model, "cpu", "float32", KnowledgeBase.from_pretrained(kb) if kb else None)
    with working("Saving"):
        if gguf:
            from colmlm_hf.native.folder import save_gguf

            save_gguf(colmlm, tokenizer, out)
        else:
            colmlm.save_pretrained(out, tokenizer=tokenizer)
    emit({"path": str(out), "key_space": colmlm.config.key_space}, as_json, lambda _: f"Wrote the model to {out}.")


def env(as_json: JsonOption = False) -> None:
    """Show the versions, the device and precision that `auto` takes, and which FAISS is active."""
    import importlib.metadata

    from colmlm_hf.modeling.devices import choose_device, choose_dtype

    faiss, device = load_faiss(), choose_device("auto")
    builds = sorted(set(importlib.metadata.packages_distributions().get("faiss", [])))
    report = {
        "colmlm_hf": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft", "huggingface_hub")},
        "faiss": f"{'faiss-gpu' if hasattr(faiss, 'StandardGpuResources') else 'faiss-cpu'} {faiss.__version__}",
        "search_device": "cuda" if gpu_count(faiss) else "cpu",
        "device": device.type,
        "dtype": str(choose_dtype("auto", device)).removeprefix("torch."),
    }
    if len(builds) > 1:
        report["warning"] = f"{' and '.join(builds)} overwrite each other. Uninstall both, then install one."
    emit(report, as_json, describe_fields)
