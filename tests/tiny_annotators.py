"""Annotators that are small enough to train in a test, and stand-ins with the layout of the authors'."""

import torch
from helpers import DOCUMENTS, ROOT, make_plain, make_tokenizer, write_lines
from transformers import AutoConfig, AutoModelForTokenClassification

from colmlm_hf.training import question_generator, span_annotator, triple_annotator

QUESTIONS = {
    "Marrowgate": "Where was she born?",
    "1961": "When was she born?",
    "the Lantern Quartet": "What was founded?",
    "1988": "When was it founded?",
    "Henrietta Voss": "Who designed it?",
    "412 metres": "How long is it?",
    "$64": "What is the cost?",
    "30 months": "How long is the warranty?",
}
CORPUS = [
    {
        **row,
        "facts": [
            {**fact, "question": QUESTIONS[span], "answer": span.replace("metres", "m")}
            for fact in row["facts"]
            for span in [row["text"][fact["start"] : fact["end"]]]
        ],
    }
    for row in DOCUMENTS
]
PLAIN = [{name: row[name] for name in ("id", "title", "text")} for row in CORPUS]
CHAT = (
    "<|im_start|>system\nYou help.<|endoftext|>\n{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{{ turn.content }}<|endoftext|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ON_CPU = ["--use_cpu", "true", "--bf16", "false", "--use_all_cores", "false"]


def save_encoder(folder, labels=("O", "B-FACT", "I-FACT")):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = dict.fromkeys((f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")), tokenizer.pad_token_id)
    config = AutoConfig.for_model(
        "modernbert", **shape, **ids, vocab_size=len(tokenizer), id2label=dict(enumerate(labels))
    )
    torch.manual_seed(0)
    AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_decoder(folder, model_type="llama"):
    model, tokenizer = make_plain(model_type, max_position_embeddings=2048, initializer_range=0.1)
    tokenizer.chat_template = CHAT
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train(kind, folder, *flags, recipe=None):
    """Returns the trained annotator's folder."""
    module = {"span": span_annotator, "question": question_generator, "triple": triple_annotator}[kind]
    save = save_encoder if kind == "span" else save_decoder
    corpus = write_lines(save(folder / "backbone") / "corpus.jsonl", CORPUS)
    arguments = ["--config", ROOT / "training" / "recipes" / recipe] if recipe else ["--learning_rate", 1e-2]
    arguments += ["--dataset", corpus, "--model_name_or_path", folder / "backbone", "--output_dir", folder / kind]
    arguments += ["--save_strategy", "no", "--report_to", "none", "--disable_tqdm", "true", *_ON_CPU, *flags]
    module.main([str(argument) for argument in arguments])
    return folder / kind
