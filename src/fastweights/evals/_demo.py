"""The demo: a tiny Titans and a window-only control, trained alike and tested on far longer texts."""

import json
import time
from pathlib import Path
from typing import Any

from transformers import set_seed

from fastweights._progress import progress_bars
from fastweights.evals._recall import DEPTHS, recall_by_length
from fastweights.evals._recall_report import Counts, plot_recall, recall_table
from fastweights.models import TitansForCausalLM, preset
from fastweights.training._recall_task import RecallTask, filler_text
from fastweights.training._recall_training import TRAINING_LENGTH, train_recall

SIZES: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "window_size": 16,
    "chunk_size": 32,
    "convolution_size": 6,  # so that the gates see the label from the key's last digit
}
# Filler between the key and the question: more than all the attention layers can span together.
GAP = 2 * SIZES["num_hidden_layers"] * SIZES["window_size"]
_MODELS = {"Titans (MAG)": "mag", "Window attention only": "window"}


def run_demo(out: Path, steps: int, max_length: int, samples: int, seed: int) -> None:
    """Prints recall by length and depth, and writes `recall.png` and `recall.json` to `out`."""
    training = RecallTask(filler_text("train"), GAP, near_misses=True)
    test = RecallTask(filler_text("test"), GAP)
    lengths = [TRAINING_LENGTH]
    while lengths[-1] < max_length:
        lengths.append(min(8 * lengths[-1], max_length))
    print(f"Each model learns to recall a five-digit key from {TRAINING_LENGTH} bytes of text.", flush=True)

    counts: Counts = {}
    seconds = {}
    for name, variant in _MODELS.items():
        set_seed(seed)
        model = TitansForCausalLM(preset("tiny", variant=variant, **SIZES))
        start = time.perf_counter()
        train_recall(model, training, steps, seed, f"Training {variant}")
        seconds[name] = round(time.perf_counter() - start, 1)
        counts[name] = []
        with progress_bars() as bars:
            task = bars.add_task(f"Testing {variant}", total=sum(lengths))
            for length, row in zip(
                lengths, recall_by_length(model, test, lengths, samples, seed), strict=True
            ):
                counts[name].append(row)
                bars.advance(task, length)

    print(recall_table(counts, lengths, samples))
    plot_recall(counts, lengths, samples, out / "recall.png")
    results = {
        "format_version": 1,
        "seed": seed,
        "steps": steps,
        "samples": samples,
        "lengths": lengths,
        "depths": DEPTHS,
        "training_seconds": seconds,
        "correct": counts,
    }
    (out / "recall.json").write_text(json.dumps(results) + "\n", encoding="utf-8")
    print(f"\nPlot: {out / 'recall.png'}")
