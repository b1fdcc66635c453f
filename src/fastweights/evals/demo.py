"""The demo: a tiny Titans and a window-only control, trained alike and tested on far longer texts."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastweights.data.tasks import NEEDLES
from fastweights.evals.help_text import help_text
from fastweights.evals.needle import heat_maps
from fastweights.evals.recall import DEPTH_BANDS, Score, recall_table, score_recall
from fastweights.evals.result_files import result_folder, write_result_files
from fastweights.evals.results import FORMAT_VERSION
from fastweights.evals.settings import ModelChoice, RecallSettings, Texts
from fastweights.evals.subject import Subject
from fastweights.training.run import train
from fastweights.training.settings import Compute

TASK = "passkey-text"
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "window_size": 16,  # less than the shortest question, so attention never sees the key
    "chunk_size": 32,
    "convolution_size": 10,  # so that the gates see the label from the key's last digit
}
RECIPE: dict[str, Any] = {
    "tasks": [TASK, "passkey-near-miss"],
    "length": 160,
    "batch_size": 16,
    "optimizer": "muon",
    "learning_rate": 0.01,
}
_MODELS = {"Titans (MAG)": "mag", "Window attention only": "window"}


def run_demo(
    out: Path, steps: int, max_length: int, samples: int, seed: int, device: str, dtype: str
) -> None:
    """Prints recall by length and depth, and writes `recall.png` and `recall.json` to `out`."""
    lengths = [128]
    while lengths[-1] < max_length:
        lengths.append(min(8 * lengths[-1], max_length))
    test = RecallSettings([TASK], lengths, DEPTH_BANDS * samples, Texts([]), None, seed)

    scores: dict[str, list[Score]] = {}
    seconds = {}
    with result_folder(out), TemporaryDirectory() as folder:
        print(
            f"Each model learns to recall a seven-digit key from {RECIPE['length']} bytes of text.",
            flush=True,
        )
        (text := Path(folder, "help.txt")).write_text(help_text("train"), "utf-8")
        for name, variant in _MODELS.items():
            start, run = time.perf_counter(), Path(folder, variant)
            options = dict(RECIPE, texts=[str(text)], variant=variant, changes=SIZES, steps=steps, seed=seed)
            train(run, options, compute=Compute(device=device, dtype=dtype))
            seconds[name] = round(time.perf_counter() - start, 1)
            subject = Subject.load(ModelChoice(str(run), device=device, dtype=dtype))
            scores[name] = score_recall(subject, {TASK: NEEDLES[TASK]}, test)
            print(f"\n{name}", recall_table(scores[name], subject, by_depth=True), "", sep="\n", flush=True)

    results = {
        "format_version": FORMAT_VERSION,
        "seed": seed,
        "steps": steps,
        "device": subject.model.device.type,
        "dtype": dtype,
        "training_seconds": seconds,
        "scores": {name: [score.as_json() for score in theirs] for name, theirs in scores.items()},
    }
    write_result_files(out, "recall", results, heat_maps(scores))
