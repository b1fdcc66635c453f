"""One token of `generate`, for every variant, beside a transformers Llama with as many parameters.

python benchmarks/decoding.py
python benchmarks/decoding.py --prompts 2048 --models full hope-attention
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

from fastweights.common.terminal import table_lines
from fastweights.models.presets import build, preset

MODELS = {
    **{variant: dict(variant=variant) for variant in ("window", "full", "mag", "mal", "mac", "lmm")},
    "hope": dict(model="hope"),
    "hope-attention": dict(model="hope", variant="attention"),
}


class Operations(TorchDispatchMode):
    """Counts the operations that torch dispatches, views included. Our CPU kernels are not among them."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **kwargs or {})


def llama(size: str) -> PreTrainedModel:
    """With the preset's width, depth, heads and vocabulary. Its feed-forward width evens the parameters.

    It runs as transformers would for a user: with torch's fused attention and its default cache.
    """
    ours = preset(size)
    shared = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    settings = {name: getattr(ours, name) for name in shared} | dict(bos_token_id=None, eos_token_id=None)
    with torch.device("meta"):
        narrowest = LlamaForCausalLM(LlamaConfig(**settings, intermediate_size=8))
        missing = build(ours).num_parameters() - narrowest.num_parameters()
    width = 8 + 8 * round(missing / (8 * 3 * ours.hidden_size * ours.num_hidden_layers))
    settings |= dict(intermediate_size=width, max_position_embeddings=2**20, attn_implementation="sdpa")
    return LlamaForCausalLM(LlamaConfig(**settings))


class MeterReadings(BaseStreamer):
    """Reads a meter at each token. As a logits processor, it would add its own cost to every model's."""

    def __init__(self, meter: Callable[[], float]) -> None:
        self.meter = meter
        self.values: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.values.append(self.meter())

    def end(self) -> None:
        pass


def per_token(model: Any, prompt: torch.Tensor, tokens: int, meter: Callable[[], float]) -> float:
    """How far `meter` moves in a mean token, without the prompt."""
    readings = MeterReadings(meter)
    model.generate(prompt, max_new_tokens=tokens + 1, do_sample=False, streamer=readings)
    # The first reading comes before the prompt is read, and the second after it.
    return (readings.values[-1] - readings.values[1]) / tokens


def operations(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    with Operations() as counter:
        return per_token(model, prompt, tokens, lambda: counter.count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--prompts", nargs="+", type=int, default=[128, 2048], help="their lengths")
    parser.add_argument("--tokens", type=int, default=256, help="the default spans Hope's longest period")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()

    torch.manual_seed(0)
    models = {"llama": llama(options.preset)}
    models |= {name: build(preset(options.preset, **MODELS[name])) for name in options.models}
    models = {name: model.to(options.device).eval() for name, model in models.items()}
    # `generate` waits for the device after every token, so the wall clock is right on a GPU too.
    clock = time.thread_time if options.cpu_time else time.perf_counter
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median of {options.repeats}")
    rows = [["prompt", "model", "parameters", "ms", "in Llamas", "operations"]]
    for length in options.prompts:
        prompt = torch.randint(256, (options.batch, length), device=options.device)
        # Counting also warms up. Then the models take turns, so that a busy moment slows them alike.
        counts = [operations(model, prompt, options.tokens) for model in models.values()]
        rounds = [
            [per_token(model, prompt, options.tokens, clock) for model in models.values()]
            for _ in range(options.repeats)
        ]
        for index, (name, model) in enumerate(models.items()):
            seconds = statistics.median(each[index] for each in rounds)
            ratio = statistics.median(each[index] / each[0] for each in rounds)
            figures = f"{1000 * seconds:.2f}", f"{ratio:.2f}", f"{counts[index]:.0f}"
            rows.append([str(length), name, f"{model.num_parameters():,}", *figures])
    print(*table_lines(rows, right=[0, 2, 3, 4, 5]), sep="\n")


if __name__ == "__main__":
    main()
