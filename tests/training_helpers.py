"""Small runs, and the paper's loss written out to compare them with."""

import json
import socket
import sys

import torch
from helpers import DOCUMENTS, ROOT, row
from torch.nn.functional import cross_entropy, normalize

from colmlm_hf import CoLMLMTrainer, CoLMLMTrainingArguments
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training import pretrain

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
# One plain step in the corpus's order, so that the change of each weight is minus its gradient.
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
ONE_STEP["train_sampling_strategy"] = "sequential"
CORPUS = [*DOCUMENTS, row("bare", "Bare", "No fact stands in this one.")]


def make_trainer(folder, model, tokenizer, rows, **settings):
    args = CoLMLMTrainingArguments(output_dir=str(folder), **{**QUIET, **settings})
    return CoLMLMTrainer(model, args, train_dataset=rows, processing_class=tokenizer)


def naive_step(model, tokenizer, groups, blocks=True):
    """The paper's loss from one sequence at a time: token loss over all groups, InfoNCE within each."""
    fact, fact_end, _ = model.config.control_ids
    token_losses, contrastive = [], 0
    for group in groups:
        keys, queries = [], []
        for one in group:
            text = one["text"]
            for span in reversed(one["facts"] * blocks):
                value = text[span["start"] - 1 : span["end"]]
                text = f"{text[: span['start'] - 1]}<FACT>{value}</FACT>{text[span['start'] - 1 :]}"
            text = f"{one['title']}\n\n{text}" if one["title"] else text
            ids = torch.tensor(tokenizer(text + tokenizer.eos_token).input_ids)
            output = model(ids[None])
            after_opening = (ids == fact).cumsum(0) > (ids == fact_end).cumsum(0)
            token_losses.append(cross_entropy(output.logits[0, :-1], ids[1:], reduction="none")[~after_opening[:-1]])
            keys += output.last_hidden_state[0, ids == fact]
            for span in one["facts"] * blocks:
                queries.append(
                    model(**tokenizer(span["question"] + "<FACT-q>", return_tensors="pt")).last_hidden_state[0, -1]
                )
        if keys:
            scores = normalize(torch.stack(keys)) @ normalize(torch.stack(queries)).T / 0.07
            contrastive -= (scores.log_softmax(0).diag().mean() + scores.log_softmax(1).diag().mean()) / 2
    (torch.cat(token_losses).mean() + 0.25 * contrastive / len(groups)).backward()
    return {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}


def towns(count, first=0, kind="Town"):
    """Rows of many lengths, with one to three facts."""
    sentences = ["It opened in [{}].", "It has [{} rooms] and is long.", "Voss paid [${}] for it and its warranty."]
    return [
        row(
            f"{kind}{n}",
            f"{kind} {n}",
            " ".join(one.format(1900 + n) for one in sentences[: 1 + n % 3]) + " So." * (n % 7),
        )
        for n in range(first, first + count)
    ]


def _words(value):
    return value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]


def flags_of(**settings):
    return [str(part) for name, value in settings.items() for part in [f"--{name}", *_words(value)]]


def run(*recipe, **settings):
    pretrain.main([*map(str, recipe), *flags_of(**{"disable_tqdm": True, **settings})])


def weights(source):
    model = source if isinstance(source, torch.nn.Module) else load_model(source)[0]
    return {name: weight.detach() for name, weight in model.named_parameters()}


def assert_same_step(source, expected):
    torch.testing.assert_close(weights(source), expected, atol=2e-4, rtol=1e-3)


def logged(folder, name):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [logs[name] for logs in history if name in logs]


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def launcher(config):
    """`accelerate launch` with one of the shipped configurations, on two processes of this machine."""
    options = flags_of(config_file=ROOT / f"training/accelerate/{config}.yaml", num_processes=2)
    options += flags_of(main_process_ip="127.0.0.1", main_process_port=free_port())
    return [sys.executable, "-m", "accelerate.commands.launch", *options]
