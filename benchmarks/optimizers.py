"""The nested optimizers beside AdamW, SGD and Muon, on a small byte model and Project Gutenberg books.

    python benchmarks/optimizers.py BOOKS --validation log_school_house.txt --held-out katrine.txt --out DIR

Each gets the same search: three rates a factor √10 apart, then more on one side until the best has a worse
rate on both. The validation book chooses the rate; the held-out book scores it. Run it again to resume.
"""

import argparse
import json
import math
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from experiments import BODY
from matplotlib.figure import Figure
from transformers import get_wsd_schedule

from fastweights.lab.training.optimizers import make_optimizer
from fastweights.models import TitansForCausalLM, preset
from fastweights.optim import M3, DeepMomentum, DeltaGD, DeltaMomentum

SIZES = dict(
    hidden_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=128,
    window_size=32,
    chunk_size=32,
)
BATCH, LENGTH, SCORED_BATCHES = 8, 128, 32


def named(name):
    return partial(make_optimizer, name)


def built(kind, **options):
    return lambda model, lr: kind(model if kind is DeltaGD else model.parameters(), lr=lr, **options)


# How to build each, and the middle of its first three rates, as a power of √10.
OPTIMIZERS = {
    "AdamW": (named("adamw"), -4),
    "SGD with momentum": (named("sgd"), -1),
    "Muon": (named("muon"), -4),
    "DeltaGD, erasure=1": (built(DeltaGD, erasure=1.0), -1),
    "DeltaGD": (built(DeltaGD), 0),
    "DeltaGD, erasure=0": (built(DeltaGD, erasure=0.0), 0),
    "DeltaMomentum": (built(DeltaMomentum), -1),
    "DeltaMomentum, precondition=True": (built(DeltaMomentum, precondition=True), -6),
    "DeepMomentum, newton_schulz_steps=0": (built(DeepMomentum, newton_schulz_steps=0), -1),
    "DeepMomentum": (built(DeepMomentum), -3),
    "DeepMomentum, hidden=0": (built(DeepMomentum, hidden=0), -3),
    "M3": (built(M3), -7),
    "M3, slow_weight=0": (built(M3, slow_weight=0.0), -7),
    "M3, averages=False, eps=1e-8": (built(M3, averages=False, eps=1e-8), -7),
}


def read(books):
    bodies = [body[1] for book in sorted(books) if (body := BODY.search(book.read_text("utf-8")))]
    return torch.frombuffer(bytearray("".join(bodies).encode()), dtype=torch.uint8)


def bits_per_byte(model, text, starts):
    ids = text[starts[:, None] + torch.arange(LENGTH)].long()
    return model(ids, labels=ids, use_cache=False).loss / math.log(2)


@torch.no_grad()
def score(model, text):
    """On windows spread evenly over `text`. A run that diverged scores infinity."""
    starts = torch.linspace(0, len(text) - LENGTH, SCORED_BATCHES * BATCH).long()
    bits = statistics.fmean(bits_per_byte(model, text, batch).item() for batch in starts.split(4 * BATCH))
    return bits if math.isfinite(bits) else math.inf


def train(build, lr, seed, steps, texts):
    """With the schedule and the clipping of `fastweights train`."""
    torch.manual_seed(seed)
    model = TitansForCausalLM(preset("tiny", **SIZES))
    optimizer = build(model, lr)
    schedule = get_wsd_schedule(optimizer, steps // 20, steps // 2, steps, decay_type="linear")
    curve, began = [], time.process_time()
    for starts in torch.randint(len(texts["train"]) - LENGTH, (steps, BATCH)):
        loss = bits_per_byte(model, texts["train"], starts)
        curve.append(loss.item())
        if not math.isfinite(curve[-1]):
            break
        (loss * math.log(2)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = (time.process_time() - began) / len(curve)
    return {
        "curve": curve,
        "seconds": seconds,
        **{x: score(model, texts[x]) for x in ("validation", "held_out")},
    }


def search(run, middle):
    """The validation score of each power of √10 that was tried."""
    scores, best = {}, middle
    while untried := [power for power in (best - 1, best, best + 1) if power not in scores]:
        scores |= {power: run(power, 0)["validation"] for power in untried}
        best = min(sorted(scores), key=scores.get)
    return dict(sorted(scores.items()))


def plot(results, file):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    curves, rates = figure.subplots(1, 2, sharey=True)
    families = [name.partition(",")[0] for name in results]
    for index, (name, (scores, runs)) in enumerate(results.items()):
        family = families[index]
        style = {
            "color": f"C{list(dict.fromkeys(families)).index(family)}",
            "linestyle": ["-", "--", ":"][index - families.index(family)],
        }
        smooth = torch.tensor([run["curve"] for run in runs]).mean(0).unfold(0, 10, 10).mean(1)
        curves.plot(10 * torch.arange(1, len(smooth) + 1), smooth, label=name, **style)
        rates.plot([10 ** (power / 2) for power in scores], list(scores.values()), marker=".", **style)
    curves.set(xlabel="step", ylabel="bits per byte", title="Training loss at the best rate", ylim=(2.4, 5.2))
    rates.set(xlabel="learning rate", xscale="log", title="Validation loss by rate")
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("books", type=Path, help="a folder of Project Gutenberg text files")
    parser.add_argument("--validation", required=True, help="the file name of the book that chooses rates")
    parser.add_argument("--held-out", required=True, help="the file name of the book to score")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS), metavar="NAME"
    )
    arguments = parser.parse_args()
    apart = {x: arguments.books / getattr(arguments, x) for x in ("validation", "held_out")}
    texts = {name: read([book]) for name, book in apart.items()}
    texts["train"] = read(set(arguments.books.glob("*.txt")) - set(apart.values()))
    arguments.out.mkdir(parents=True, exist_ok=True)

    def run(name, power, seed):
        file = arguments.out / f"{name} {power} {seed} {arguments.steps}.json"
        if not file.exists():
            result = train(OPTIMIZERS[name][0], 10 ** (power / 2), seed, arguments.steps, texts)
            file.write_text(json.dumps(result))
        return json.loads(file.read_bytes())

    results = {}
    print(f"{'optimizer':48}{'rate':>8}{'tried':>7}{'held out':>10}{'spread':>8}{'ms/step':>9}")
    for name in arguments.optimizers:
        scores = search(partial(run, name), OPTIMIZERS[name][1])
        best = min(scores, key=scores.get)
        runs = [run(name, best, seed) for seed in range(arguments.seeds)]
        results[name], bits = (scores, runs), [run["held_out"] for run in runs]
        print(
            f"{name:48}{10 ** (best / 2):8.2g}{len(scores):7}{statistics.fmean(bits):10.3f}"
            f"{max(bits) - min(bits):8.3f}{1000 * statistics.median(run['seconds'] for run in runs):9.0f}",
            flush=True,
        )
    plot(results, arguments.out / "optimizers.png")


if __name__ == "__main__":
    main()
