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
from fastweights.lab.evals.model import EvaluatedModel, ModelChoice
from fastweights.lab.evals.recall import (
    DEPTH_BANDS,
    RecallSettings,
    Score,
    heat_maps,
    help_text,
    recall_table,
    score_recall,
)
from fastweights.lab.evals.results import FORMAT_VERSION
from fastweights.lab.result_files import result_folder, write_result_files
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


def run_demo(
    out: Path, *, steps: int, max_length: int, samples: int, seed: int, device: str, dtype: str
) -> None:
    """Prints recall by length and depth, and writes `recall.png` and `recall.json` to `out`.

    The lengths grow eightfold from 128 bytes to `max_length`. Each has `samples` in every fifth of the depth.
    """
    lengths = [128]
    while lengths[-1] < max_length:
        lengths.append(min(8 * lengths[-1], max_length))
    test = RecallSettings(
        tasks=[TASK],
        lengths=lengths,
        samples=DEPTH_BANDS * samples,
        haystack=Texts([]),
        batch_size=None,
        seed=seed,
    )

    scores: dict[str, list[Score]] = {}
    seconds = {}
    with result_folder(out), TemporaryDirectory() as folder:
        print(
            f"Each model learns to recall a seven-digit key from {RECIPE['length']} bytes of text.",
            flush=True,
        )
        (text := Path(folder, "help.txt")).write_text(help_text("train"), "utf-8")
        for name, (variant, width) in _MODELS.items():
            start, run = time.perf_counter(), Path(folder, variant)
            sizes = SIZES | {"intermediate_size": width}
            options = dict(RECIPE, texts=[str(text)], variant=variant, changes=sizes, steps=steps, seed=seed)
            train(run, options, compute=Compute(device=device, dtype=dtype))
            seconds[name] = round(time.perf_counter() - start, 1)
            evaluated = EvaluatedModel.load(ModelChoice(str(run), device=device, dtype=dtype))
            scores[name] = score_recall(evaluated, {TASK: NEEDLES[TASK]}, test)
            table = recall_table(scores[name], evaluated.window, by_depth=True)
            print(f"\n{name}\n{table}\n", flush=True)

    results = {
        "format_version": FORMAT_VERSION,
        "seed": seed,
        "steps": steps,
        "device": evaluated.model.device.type,
        "dtype": dtype,
        "training_seconds": seconds,
        "scores": {name: [score.as_json() for score in scores[name]] for name in scores},
    }
    write_result_files(out, "recall", results, heat_maps(scores))
