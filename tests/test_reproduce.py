"""The commands of docs/reproduce.md, made tiny, with every source of data on a loopback Hub."""

import io
import json
import os
import re
import runpy
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from evaluation_helpers import QUESTIONS, marking, write_benchmarks
from helpers import DOCUMENTS, ROOT
from loopback_hub import Repository
from scripted_server import ScriptedServer
from tiny_annotators import save_decoder, save_encoder
from training_helpers import towns

from colmlm_hf.evaluation import factscore, nlu, probes
from colmlm_hf.evaluation.options import Options
from colmlm_hf.evaluation.tofu.sets import read_sets

ON_CPU = "--use_cpu true --bf16 false --report_to none --disable_tqdm true --learning_rate 1e-2"
ANNOTATOR = f"{ON_CPU} --gradient_accumulation_steps 1 --model_name_or_path"
SMALLER = {
    "train_span_annotator": f"{ANNOTATOR} encoder --max_steps 30 --max_length 64",
    "train_question_generator": f"{ANNOTATOR} decoder --max_steps 100 --document_length 128 --max_length 1024 "
    "--lora_r 0 --activation_checkpointing false",
    "pretrain": f"{ON_CPU} --architecture tiny --max_steps 3 --max_length 256 --global_batch_size 2 "
    "--held_out_documents 2 --per_device_train_batch_size 2 --torch_compile false --dataloader_num_workers 0",
    "eval": "--max-new-tokens 4",
}


def endpoint(request):
    is_judge = request.body["model"] == "judge"
    return marking(request) if is_judge else re.sub(r"19\d\d", r'<FACT q="When?" a="then">\g<0></FACT>', request.chunk)


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_lines(rows):
    return "".join(json.dumps(one) + "\n" for one in rows).encode()


def serve_data_set(hub, repo_id, splits):
    """`splits` has the rows of each (subset, split)."""
    configs = {}
    for subset, split in splits:
        configs.setdefault(subset, []).append({"split": split, "path": f"{subset}-{split}.jsonl"})
    about = yaml.safe_dump({"configs": [{"config_name": name, "data_files": files} for name, files in configs.items()]})
    files = {"{}-{}.jsonl".format(*name): as_lines(rows) for name, rows in splits.items()}
    hub.repos.setdefault(("dataset", repo_id), Repository()).commit(
        {**files, "README.md": f"---\n{about}---\n".encode()}
    )


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, path in files.items():
            archive.write(path, name)
    return buffer.getvalue()


@pytest.fixture
def sources(hub, monkeypatch, tmp_path):
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "HF_DATASETS_CACHE": tmp_path / "home/datasets",
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }.items():
        monkeypatch.setattr(f"datasets.config.{name}", value)
    data, texts = write_benchmarks(tmp_path / "data"), [{"id": one["id"], "text": one["text"]} for one in towns(9)]
    articles = [{"title": one["title"], "text": one["text"]} for one in DOCUMENTS]
    for repo_id, splits in {
        "allenai/dolmino-mix-1124": {("wiki", "train"): texts},
        "HuggingFaceFW/fineweb-edu": {("sample-10BT", "train"): texts[:3], ("CC-MAIN-2025-26", "train"): texts[:2]},
        "wikimedia/wikipedia": {(f"20231101.{name}", "train"): articles for name in ("en", "simple")},
        "mandarjoshi/trivia_qa": {("rc.nocontext", "validation"): QUESTIONS},
        "akariasai/PopQA": {("default", "test"): QUESTIONS},
        "google/simpleqa-verified": {("default", "eval"): QUESTIONS},
        "locuslab/TOFU": {(path.stem, "train"): rows_in(path) for path in (data / "tofu").iterdir()},
    }.items():
        serve_data_set(hub, repo_id, splits)
    hub.repos.setdefault(("model", "org/files"), Repository()).commit(
        {
            "simpleqa.csv": b"problem,answer\nWho designed it?,Voss\n",
            "lama.zip": zipped({"data/TREx/P19.jsonl": data / "trex/P19.jsonl"}),
            "factscore.zip": zipped({factscore._PEOPLE.inside: data / "factscore.txt"}),
        }
    )

    def moved(source):
        return source._replace(url=f"{hub.url}/org/files/resolve/main/{source.name}")

    monkeypatch.setitem(probes._SETS, "simpleqa", moved(probes._SETS["simpleqa"]))
    monkeypatch.setattr(probes, "_LAMA", moved(probes._LAMA))
    monkeypatch.setattr(factscore, "_PEOPLE", moved(factscore._PEOPLE))
    return hub


def carry_out(command, colmlm, monkeypatch):
    """In this process, in place of `accelerate launch` and Ray, which have tests of their own."""
    command = re.sub(r"accelerate launch( --config_file \S+)? ", "", command).replace(" --engine ray", "")
    program, *arguments = shlex.split(os.path.expandvars(command).replace("-m colmlm_hf.cli", "colmlm"))
    if program == "colmlm":
        done = colmlm(*arguments, *SMALLER.get(arguments[0], "").split())
        assert done.status == 0, f"{command}\n{done.err}"
    else:
        monkeypatch.setattr(sys, "argv", [program, *arguments, *SMALLER[Path(program).stem].split()])
        runpy.run_path(str(ROOT / program), run_name="__main__")


def test_the_chain_runs_from_raw_text_to_table_1_and_the_hub(sources, colmlm, monkeypatch):
    save_encoder(Path("encoder"))
    save_decoder(Path("decoder"))
    with ScriptedServer(endpoint) as server:
        for name, value in {
            "OPENAI_BASE_URL": server.url,
            "SEED_MODEL": "seed",
            "JUDGE": "judge",
            "ORG": "org",
        }.items():
            monkeypatch.setenv(name, value)
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/reproduce.md").read_text(), re.DOTALL):
            if kind == "python":
                exec(block, {})
            for command in block.replace("\\\n", "").splitlines() if kind == "bash" else ():
                carry_out(command, colmlm, monkeypatch)
    table = Path("runs/report/README.md").read_text().partition("## Table 1")[2].partition("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("| runs/")]
    assert [len(re.findall(r"\[\d+\]", line)) for line in rows] == [6, 6]
    assert "facts.sqlite" in sources["org/co-lmlm-wiki"].files()


def test_the_other_defaults_are_read_and_a_failed_download_says_what_to_do(sources, evaluating_from_hub):
    assert evaluating_from_hub("perplexity").rows[0]["n"] == 3
    assert evaluating_from_hub("perplexity", "--data", "fineweb-edu").rows[0]["n"] == 2
    assert (
        evaluating_from_hub(
            "popqa", "--data", "mandarjoshi/trivia_qa", "--subset", "rc.nocontext", "--split", "validation"
        ).rows[0]["n"]
        == 5
    )
    assert read_sets(Options())[0] == read_sets(Options(data="data"))[0]
    for name in nlu.SETS:
        config, rows = nlu._config(name), rows_in(Path(f"data/nlu/{name}.jsonl"))
        splits = {"train": rows[:6], config.get("test_split") or "validation": rows[6:]}
        subset = config.get("dataset_name") or "default"
        serve_data_set(sources, config["dataset_path"], {(subset, split): own for split, own in splits.items()})
    assert nlu.Nlu("nlu", Options()).data.description["rows"] == 35
    sources["org/files"].commit({"lama.zip": b"<html>Sign in</html>"})
    assert "give it as --data" in " ".join(evaluating_from_hub("trex").err.split())


@pytest.fixture
def evaluating_from_hub(colmlm):
    save_decoder(Path("plain"))
    return lambda *arguments: colmlm("eval", *arguments, "--model", "plain", "--json")
