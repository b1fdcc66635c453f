"""SmolLM2-135M reads a long text, as it is and as a Titans model. Plots loss, speed and memory by position.

    python examples/long_text.py BOOK.txt

The base stops at its last position. Without its writes, the converted model has only its window.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweights as fw
from fastweights.data import read_document
from fastweights.pretrained.conversion.report import cache_bytes

BASE = "HuggingFaceTB/SmolLM2-135M"
MEMORY = Path(__file__).parents[1] / "checkpoints" / "smollm2-135m-titans"


@torch.no_grad()
def read(model, ids, piece):
    """For each piece: its last position, its mean loss, its tokens a second, and the cache's megabytes."""
    cache, rows = None, []
    for start in range(0, len(ids) - piece, piece):
        began = time.perf_counter()
        output = model(ids[None, start : start + piece], cache=cache, use_cache=True)
        speed, cache = piece / (time.perf_counter() - began), output.cache
        loss = F.cross_entropy(output.logits[0].float(), ids[start + 1 : start + piece + 1])
        rows.append([start + piece, loss.item(), speed, cache_bytes(cache) / 1e6])
    return torch.tensor(rows).T


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--memory", type=Path, default=MEMORY, help="a folder from `fastweights convert`")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--out", type=Path, default=Path("runs/long-text.png"))
    options = parser.parse_args(arguments)
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(BASE)(read_document(options.text), verbose=False).input_ids
    )
    ids = ids[: options.tokens + 1]
    if (piece := len(ids) // 16) < 2:
        parser.error(f"{options.text} has only {len(ids)} tokens; give a long text")

    def load():
        return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)

    base, titans = load(), fw.load_memory(load(), options.memory)
    read(titans, ids[: piece + 1], piece)  # The first call loads the kernels.
    curves = {}
    for name, model, context, limit in [
        ("Titans, writes off", titans, fw.writes_disabled(titans), len(ids)),
        ("Titans", titans, nullcontext(), len(ids)),
        ("Titans with slots", fw.load_memory(load(), options.memory, slots=65536), nullcontext(), len(ids)),
        ("The base", base, nullcontext(), base.config.max_position_embeddings + 1),
    ]:
        with context:
            curves[name] = read(model, ids[:limit], piece)
        print(f"{name}: perplexity {curves[name][1].mean().exp():.2f} on {curves[name][0, -1]:,.0f} tokens")

    figure = Figure((11, 3.2), layout="constrained")
    axes = figure.subplots(1, 3)
    for (name, (position, loss, speed, size)), colour in zip(
        curves.items(), ("0.6", "C0", "C2", "C3"), strict=True
    ):
        # Passages differ far more than the models do, so each loss is set against the first model's.
        gain = loss - curves["Titans, writes off"][1, : len(loss)]
        for axis, values in zip(axes, (gain, speed, size), strict=True):
            axis.plot(position, values, ".-", color=colour, label=name)
    for axis, title in zip(
        axes, ("Loss against writes off, nats", "Tokens a second", "Cache, MB"), strict=True
    ):
        axis.set(title=title, xlabel="Position")
    axes[1].set_ylim(0)
    axes[2].legend()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=110)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
