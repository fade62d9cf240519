"""A corpus that every method can train on, a text encoder for it, and each method's decoding written out."""

import torch
from helpers import make_tokenizer, stored_keys
from tiny_annotators import CORPUS
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel

from colmlm_hf.modeling.text_encoder import TextEncoder

RIVALS = ("asker", "relational", "cross-attention")
RELATIONS = iter(["town", "born", "founded", "year", "designed", "long", "costs", "warranty"])
ROWS = [
    {**row, "facts": [{**fact, "subject": row["id"], "relation": next(RELATIONS)} for fact in row["facts"]]}
    for row in CORPUS
]
STARTS = ["Tessa Orlan\n\nShe was born in", "The kettle costs", "Brennick Viaduct\n\nIt was designed by", "Hi"]


def save_text_encoder(folder, seed=0):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    shape = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(seed)
    model = AutoModel.from_config(AutoConfig.for_model("bert", **shape, vocab_size=len(tokenizer)))
    model.embeddings.word_embeddings.weight.data *= 20  # so that words tell texts apart, and positions do not
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _ranked(kb, query):
    values = {one.fact_id: one.value for one in kb.list_facts()}
    return sorted(((float(key @ query.numpy()), values[fact]) for fact, key in stored_keys(kb).items()), reverse=True)


def _best(logits, banned):
    return int(logits.index_fill(0, torch.tensor(banned), -torch.inf).argmax())


@torch.no_grad()
def naive_written(model, tokenizer, kb, prompt, count, threshold):
    """The stream of one row, with no cache and no FAISS."""
    config, encode = model.config, TextEncoder.of(model.config, model.device)
    opening, *_, closing = marks = config.query_token_ids
    stream, served = tokenizer(prompt).input_ids, False
    while count and stream[-1] != tokenizer.eos_token_id:
        banned = [token for token in config.reserved_ids if served or token != opening]
        token = _best(model(torch.tensor([stream])).logits[0, -1], banned)
        if not (served := token == opening):
            stream, count = [*stream, token], count - 1
            continue
        query = [opening]
        while query[-1] != closing and len(query) <= config.query_length:
            query.append(int(model(torch.tensor([stream + query])).logits[0, -1].argmax()))
        if [token for token in query if token in (*config.reserved_ids, tokenizer.eos_token_id)] == marks:
            text = " ".join(
                tokenizer.decode([one if one not in marks else tokenizer(" ").input_ids[0] for one in query]).split()
            )
            score, value = _ranked(kb, encode([text])[0])[0]
            if score >= threshold:
                stream += [*query, *tokenizer(f" {value}").input_ids, config.fact_end_token_id]
    return stream


@torch.no_grad()
def naive_fused(model, tokenizer, kb, prompt, count, threshold):
    stream, encode = tokenizer(prompt).input_ids, TextEncoder.of(model.config, model.device)
    while count and stream[-1] != tokenizer.eos_token_id:
        state = model(torch.tensor([stream])).last_hidden_state[:, -1]
        best = _ranked(kb, normalize(model.projection(state))[0])[: model.config.attended_facts]
        if best := [(score, value) for score, value in best if score >= threshold]:
            scores, values = zip(*best, strict=True)
            state, _ = model.fusion(state, encode(values), torch.arange(len(best))[None], torch.tensor([scores]))
        stream, count = [*stream, _best(model.lm_head(state)[0], model.config.reserved_ids)], count - 1
    return stream
