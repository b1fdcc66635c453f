"""`fastweights demo`: what a neural memory adds to attention, shown on two tiny models.

Both learn, in the same way, to recall a pass key from a short text. One is a Titans (MAG). The other, the
control, has the same sliding-window attention and no memory. The key always lies outside that window, so only
a memory can carry it to the question. Both are then tested on texts far longer than any in their training.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastweights.data.documents import Texts
from fastweights.lab.evals import recall
from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.evals.settings import ModelChoice, RecallSettings
from fastweights.lab.result_files import result_folder, write_results
from fastweights.lab.samples.tasks import NEEDLES
from fastweights.lab.training.run import train
from fastweights.lab.training.settings import Compute

TASK = "passkey-text"
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "window_size": 16,  # less than the shortest question, so attention never sees the key
    "chunk_size": 32,
    "convolution_size": 10,  # At the key's last digit, the gates can still see the words before the key.
}
RECIPE: dict[str, Any] = {
    "tasks": [TASK, "passkey-near-miss"],
    "length": 160,
    "batch_size": 16,
    "optimizer": "muon",
    "learning_rate": 0.01,
    "validate_every": 0,
}
# Each one's variant, and the feed-forward width that gives both as many parameters.
_MODELS = {"Titans (MAG)": ("mag", 256), "Window attention only": ("window", 408)}


def run_demo(out: Path, steps: int, max_length: int, samples: int, seed: int, compute: Compute) -> None:
    """Prints recall by length and depth, and writes `recall.png` and `recall.json` to `out`."""
    lengths = [128]
    while lengths[-1] < max_length:
        lengths.append(min(8 * lengths[-1], max_length))
    test = RecallSettings(lengths=lengths, samples=recall.DEPTH_BANDS * samples, seed=seed)
    scores, seconds = {}, {}
    with result_folder(out), TemporaryDirectory() as folder:
        print(f"Each model learns to recall a seven-digit key from {RECIPE['length']} bytes.", flush=True)
        (text := Path(folder, "help.txt")).write_text(recall.help_text("train"), "utf-8")
        for name, (variant, width) in _MODELS.items():
            start, run = time.perf_counter(), Path(folder, variant)
            sizes = SIZES | {"intermediate_size": width}
            options = dict(RECIPE, texts=[str(text)], variant=variant, changes=sizes, steps=steps, seed=seed)
            train(run, options, compute=compute)
            seconds[name] = round(time.perf_counter() - start, 1)
            evaluated = EvaluatedModel(ModelChoice(name=str(run), device=compute.device, dtype=compute.dtype))
            scores[name] = recall.score_recall(evaluated, {TASK: NEEDLES[TASK]}, test, Texts([]))
            print(f"\n{name}\n{recall.recall_table(scores[name], None, by_depth=True)}\n", flush=True)
    results = {
        "seed": seed,
        "steps": steps,
        "device": evaluated.model.device.type,
        "dtype": compute.dtype,
        "training_seconds": seconds,
        "scores": {name: [score.as_json() for score in scores[name]] for name in scores},
    }
    write_results(out, "recall", results, recall.heat_maps(scores, test))
