"""Small random models of each family that a memory can be added to, and readers on them."""

from functools import cache

import torch
from helpers import make_model
from transformers import AutoConfig, AutoModelForCausalLM

import fastweights as fw
from fastweights.lab.samples.tokenizer import byte_tokenizer

FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_HYBRID = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
)
_SLIDING = dict(
    sliding_window=10,
    layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    query_pre_attn_scalar=16,
)
# The other families that the manual names, each with the settings that make it tiny.
MORE_FAMILIES = {
    "mistral": dict(sliding_window=10),
    "mixtral": dict(num_local_experts=4),
    "qwen3_moe": _EXPERTS | dict(mlp_only_layers=[0]),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | dict(shared_expert_intermediate_size=16),
    "gemma3_text": _SLIDING,
    "gemma3": _SLIDING,
}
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
    settings = tokens | sizes | {"initializer_range": 0.15} | MORE_FAMILIES.get(family, {}) | changes
    if family == "gemma3":  # The larger sizes see images too.
        vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=3, num_attention_heads=1)
        vision |= dict(image_size=8, patch_size=4)
        settings = dict(text_config=settings, vision_config=vision, mm_tokens_per_image=1)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()


def offloaded(folder, family="llama", parts=("layers.0", "layers.2")):
    """Loaded with some `parts` left on the disk."""
    names = ["embed_tokens", "layers.0", "layers.1", "layers.2", "norm", "rotary_emb"]
    places = {f"model.{name}": "disk" if name in parts else "cpu" for name in names} | {"lm_head": "cpu"}
    return AutoModelForCausalLM.from_pretrained(
        save_tiny(folder, family), device_map=places, offload_folder=folder / "offload"
    )


shared = cache(tiny)  # Readers never change a model.


def open_reader(folder, model="llama", **options):
    """A random model finds any text unlike the probe, so that guard is off unless a test asks for it."""
    model = shared(model) if isinstance(model, str) else model
    if not isinstance(model, fw.TitansForCausalLM | fw.HopeForCausalLM):
        has_mlps_alone = options.get("periods", True) and "slots" not in options
        options = {"window": 24, "kind": "mlps" if has_mlps_alone else None} | options
    options = dict(periods=(8,), probe="Some plain words.", probe_margin=float("inf")) | options
    return fw.Reader.open(folder, model, tokenizer=TOKENIZER, **options)


def open_slots(folder, model="llama", **options):
    """A reader that is given no setting of the MLPs, and so has slots. Its chunks are half its window."""
    return open_reader(folder, model, **{"periods": None, **options})


def memory_hash(reader):
    """Of all that the current revision holds."""
    return next(e.memory_hash for e in reader.log() if e.revision == reader.revision and e.memory_hash)


def save_tiny(folder, family="llama", seed=0):
    tiny(family, seed).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder
