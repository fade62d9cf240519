"""Two real processes, started by `accelerate launch` with the shipped configurations, against one."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import DOCUMENTS, ROOT, make_model, row, write_lines
from method_helpers import save_text_encoder
from safetensors.torch import load_file
from training_helpers import (
    ONE_STEP,
    assert_same_step,
    launcher,
    logged,
    naive_step,
    run,
    towns,
    weights,
)

BARE = [row(f"bare{n}", "Bare", "No fact stands in this one." + " So." * n) for n in range(3)]
# In this order, and one row at a time, the second rank gets no fact at all.
LOPSIDED = [one for pair in zip(DOCUMENTS, BARE, strict=True) for one in pair]
ONE_ROW = {**ONE_STEP, "model_name_or_path": "start", "per_device_train_batch_size": 1, "global_batch_size": 6}
LONGER = {
    "model_name_or_path": "tied",
    "dataset": "towns.jsonl",
    "packing": True,
    "max_length": 96,
    "global_batch_size": 6,
    "per_device_train_batch_size": 1,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow the rounding of tiny gradients up to whole steps
    "held_out_documents": 3,
    "per_device_eval_batch_size": 1,
    "mask_same_questions": True,
    "activation_checkpointing": True,
}
OTHER_METHODS = {
    method: {**ONE_ROW, "dataset": "lopsided.jsonl", "method": method, "text_encoder": "encoder"}
    for method in ("asker", "cross-attention")
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    make_model()[0].save_pretrained(folder / "start")
    make_model(tie_word_embeddings=True)[0].save_pretrained(folder / "tied")
    save_text_encoder(folder / "encoder")
    write_lines(folder / "lopsided.jsonl", LOPSIDED)
    write_lines(folder / "uneven.jsonl", towns(6))
    write_lines(folder / "towns.jsonl", towns(30) + towns(10))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("COLMLM_HOME", str(folder))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        run(**LONGER, output_dir="alone", use_cpu=True)
        run(**LONGER, output_dir="lora", use_cpu=True, lora_r=2)
        for method, settings in OTHER_METHODS.items():
            run(**{**settings, "output_dir": method, "use_cpu": True})
        yield folder


def launch(work, config, **plan):
    (work / "plan.json").write_text(json.dumps(plan))
    command = [*launcher(config), ROOT / "tests/rank_script.py", "plan.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank1]" not in line)[-8000:]


def runs(name):
    return [
        {**ONE_ROW, "dataset": "lopsided.jsonl", "output_dir": f"{name}/lopsided"},
        {**ONE_ROW, "dataset": "uneven.jsonl", "output_dir": f"{name}/uneven"},
        {**ONE_ROW, "dataset": "uneven.jsonl", "output_dir": f"{name}/uncached", "gradient_caching": False},
        {**LONGER, "output_dir": f"{name}/longer"},
        {**LONGER, "output_dir": f"{name}/bf16", "bf16": True},
        {**LONGER, "output_dir": f"{name}/resumed", "resume_from_checkpoint": f"{name}/longer/checkpoint-2"},
        *({**settings, "output_dir": f"{name}/{method}"} for method, settings in OTHER_METHODS.items()),
    ]


@pytest.fixture(scope="module")
def ddp(work):
    by_rank = [[DOCUMENTS[:2], DOCUMENTS[2:], []], [BARE[:1], BARE[1:], []]]
    lora = {**LONGER, "output_dir": "ddp/lora", "lora_r": 2}
    launch(work, "ddp", runs=[*runs("ddp"), lora], sharded=["start", by_rank, "sharded.pt"])
    return work / "ddp"


@pytest.fixture(scope="module")
def fsdp2(work):
    launch(work, "fsdp2", runs=runs("fsdp2"))
    return work / "fsdp2"


@pytest.fixture(params=["ddp", "fsdp2"])
def results(request):
    return request.getfixturevalue(request.param)


def test_two_ranks_take_the_step_of_the_whole_batch(results):
    assert_same_step(results / "lopsided", naive_step(*make_model(), [LOPSIDED]))
    assert_same_step(results / "uneven", naive_step(*make_model(), [towns(6)]))


def test_without_caching_negatives_still_cross_ranks(results):
    assert_same_step(results / "uncached", naive_step(*make_model(), [towns(2, first) for first in (0, 2, 4)]))


def test_a_packed_run_does_not_depend_on_the_number_of_ranks(work, results):
    torch.testing.assert_close(weights(results / "longer"), weights(work / "alone"), atol=2e-5, rtol=0)
    for name in ("loss", "token_loss", "contrastive_loss", "retrieval_accuracy", "pairs", "eval_loss"):
        assert logged(results / "longer", name) == pytest.approx(logged(work / "alone", name), rel=1e-4) != []


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_nor_does_another_methods_step(work, results, method):
    torch.testing.assert_close(weights(results / method), weights(work / method), atol=2e-4, rtol=1e-3)


def test_bf16_keeps_fp32_weights(results):
    assert {weight.dtype for weight in load_file(results / "bf16/model.safetensors").values()} == {torch.float32}
    mixed, exact = (logged(results / name, "loss") for name in ("bf16", "longer"))
    assert mixed == pytest.approx(exact, rel=0.03) and mixed != exact


def test_an_adapter_does_not_depend_on_the_number_of_ranks(work, ddp):
    torch.testing.assert_close(weights(ddp / "lora"), weights(work / "lora"), atol=1e-3, rtol=0)
    assert logged(ddp / "lora", "loss") == pytest.approx(logged(work / "lora", "loss"), rel=1e-4)


def test_two_ranks_resume_exactly(results):
    torch.testing.assert_close(weights(results / "resumed"), weights(results / "longer"), atol=0, rtol=0)
    assert weights(results / "longer/checkpoint-2").keys() == weights(results / "longer").keys()


def test_fully_shard_takes_the_unsharded_step(work, ddp):
    expected = naive_step(*make_model(), [LOPSIDED])
    torch.testing.assert_close(torch.load(work / "sharded.pt"), expected, atol=2e-4, rtol=1e-3)


SRUN = """#!/bin/bash
shift  # --cpus-per-task
SLURM_NODEID=0 "$@" & first=$!
SLURM_NODEID=1 "$@"; second=$?
wait $first && exit $second
"""


@pytest.mark.slow
def test_the_slurm_script_saves_on_sigterm_and_goes_on_when_submitted_again(work):
    """Stand-ins for `srun` and `scontrol` put two nodes of one process each on this machine."""
    (work / "bin").mkdir()
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/bash\necho 127.0.0.1; echo second\n"}.items():
        (work / "bin" / name).write_text(script)
        (work / "bin" / name).chmod(0o755)
    (work / "training").symlink_to(ROOT / "training")
    slurm = {"NNODES": 2, "GPUS_ON_NODE": 1, "CPUS_PER_TASK": 1, "JOB_NODELIST": "nodes", "JOB_ID": os.getpid()}
    environment = {**os.environ, **{f"SLURM_{name}": str(value) for name, value in slurm.items()}}
    environment["PATH"] = os.pathsep.join([str(work / "bin"), sys.executable.rpartition("/")[0], os.environ["PATH"]])
    settings = {**LONGER, "streaming": True, "dataloader_num_workers": 1, "output_dir": "slurm", "save_total_limit": 2}
    (work / "recipe.yaml").write_text(json.dumps(settings))

    def submit(steps):
        command = ["bash", "training/accelerate/slurm.sbatch", "recipe.yaml", "--max_steps", str(steps)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    job, deadline = submit(100_000), time.monotonic() + 150
    while not list(work.glob("slurm/checkpoint-*/trainer_state.json")):
        assert job.poll() is None and time.monotonic() < deadline, job.communicate(timeout=5)[1][-3000:]
        time.sleep(0.1)
    processes = psutil.Process(job.pid).children(recursive=True)
    for process in processes:
        if "python" in process.exe():  # the launchers, the ranks and their workers
            process.send_signal(signal.SIGTERM)
    said = job.communicate(timeout=90)[1]
    step = int(said.partition("Saved step ")[2].split()[0])
    assert not psutil.wait_procs(processes, timeout=20)[1] and "Traceback" not in said
    assert {path.name for path in work.glob(f"slurm/checkpoint-{step}/data_*")} == {
        f"data_position_{rank}.json" for rank in (0, 1)
    }

    job = submit(step + 2)
    said = job.communicate(timeout=150)[1]
    assert job.returncode == 0 and "x 2 processes" in said, said[-3000:]
    assert len(logged(work / "slurm", "loss")) == step + 2
