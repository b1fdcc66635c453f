"""Small random models of each family that a memory can be added to, and readers on them."""

from functools import cache

import torch
from helpers import make_model
from transformers import AutoConfig, AutoModelForCausalLM

import fastweights as fw
from fastweights.training._tokenizer import byte_tokenizer

FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]
OURS = ["mac", "mag", "hope"]
TOKENIZER = byte_tokenizer()
STORY = "The whale saw Zoë at the café and swam home. " * 3
IDS = list(STORY.encode())


def tiny(family="llama", seed=0, **changes):
    tokens = dict(vocab_size=257, bos_token_id=256, eos_token_id=256)
    if family in OURS:
        return make_model(variant=family, **tokens)
    sizes = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, max_position_embeddings=128)
    if family != "gpt2":
        sizes |= dict(intermediate_size=48, num_key_value_heads=1, head_dim=16)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **tokens | sizes | {"initializer_range": 0.15} | changes)
    return AutoModelForCausalLM.from_config(config).eval()


shared = cache(tiny)  # Readers never change a model.


def open_reader(folder, model="llama", **options):
    """A random model finds any text unlike the probe, so that guard is off unless a test asks for it."""
    model = shared(model) if isinstance(model, str) else model
    if not isinstance(model, fw.TitansForCausalLM | fw.HopeForCausalLM):
        options = {"window": 24} | options
    options = dict(periods=(8,), probe="Some plain words.", probe_margin=float("inf")) | options
    return fw.Reader.open(folder, model, tokenizer=TOKENIZER, **options)


def memory_hash(reader):
    """Of all that the current revision holds."""
    return next(e.memory_hash for e in reader.log() if e.revision == reader.revision and e.memory_hash)


def save_tiny(folder, family="llama", seed=0):
    tiny(family, seed).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder
