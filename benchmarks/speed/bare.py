"""What a user could write in place of a command. `commands` runs each function in a fresh process."""

from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastweights.models.presets import build, preset


def train(size: str, steps: int, rows: int, length: int, as_llama: bool = False) -> None:
    """On random bytes. Nothing is scored, plotted or saved."""
    model = build(preset(size))
    if as_llama:
        from speed.models import llama

        model = llama(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for ids in torch.randint(256, (steps, rows, length)):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def tokenize(folder: str, file: str) -> None:
    tokenizer, text = AutoTokenizer.from_pretrained(folder).backend_tokenizer, Path(file).read_text("utf-8")
    tokenizer.encode_batch_fast([text[start : start + 2**16] for start in range(0, len(text), 2**16)])


@torch.no_grad()
def score(folder: str, file: str, passes: int) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids, cache = torch.tensor(tokenizer.encode(Path(file).read_text("utf-8")) * passes), None
    for inputs, targets in zip(ids[:-1].split(2048), ids[1:].split(2048), strict=True):
        output = model(inputs[None], cache=cache)
        _, cache = F.cross_entropy(output.logits[0], targets), output.cache


@torch.no_grad()
def read(folder: str, rows: int, length: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder)
    for ids in torch.randint(256, (rows, 1, length)):
        model(ids, logits_to_keep=1)


def generate(folder: str, tokens: int) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The sea", return_tensors="pt")
    tokenizer.decode(model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0])
