"""A small byte model learns novels, then PEPs, then Python. What does each method forget, at equal learning?

    python benchmarks/domains.py DATA --out runs/domains

DATA holds `novels/` and `peps/`. The code is the top level of this Python's standard library. Seed 0 tries
all of a method's settings, and the validation texts choose those on its curve of forgetting against learning.
Every seed then runs those, and the tables are from the test texts. Run it again to resume.
"""

import argparse
import json
import math
import sysconfig
import tarfile
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from experiments import needed, novels_archive, print_table
from matplotlib.figure import Figure
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import get_wsd_schedule

from fastweights.lab.training.optimizers import make_optimizer
from fastweights.layers import ContinuumMemory
from fastweights.models.presets import build, preset
from fastweights.ops import workload
from fastweights.optim import Dreams

DOMAINS = "novels", "peps", "code"
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "chunk_size": 8}
MODELS = {
    "mag": {"window_size": 32, "chunk_size": 32, "memory_depth": 1},
    "hope": {"model": "hope"},
    "hope-without-continuum": {"model": "hope", "continuum_periods": []},
}
ROWS, LENGTH, FIRST_STEPS, FIRST_RATE, STEPS = 8, 64, 2000, 8e-3, 96
EXTRA_ROWS, SURVEYED_ROWS, SCORED_ROWS = 2, 128, 256
# Equal learning is this many bits per byte above the best that AdamW reaches.
MARGINS = 0.0, 0.05, 0.2


@cache
def domain(data, name):
    """The bytes of the parts "train", "valid" and "test", which share no file."""
    if name == "code":
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        parts = [
            ({0: "test", 5: "valid"}.get(i % 10, "train"), file.read_bytes()) for i, file in enumerate(files)
        ]
    else:
        peps = data / "peps/peps.tar.xz", "https://github.com/python/peps"
        with tarfile.open(novels_archive(data) if name == "novels" else needed(*peps), "r|xz") as archive:
            parts = [(Path(x.name).parent.name, archive.extractfile(x).read()) for x in archive if x.isfile()]
    texts = {
        part: b"".join(text for its, text in parts if its == part) for part in ("train", "valid", "test")
    }
    return {
        part: torch.frombuffer(bytearray(text.replace(b"\r\n", b"\n")), dtype=torch.uint8)
        for part, text in texts.items()
    }


def windows(text, starts):
    return text[starts[:, None] + torch.arange(LENGTH)].long()


def draw(text, rows, generator=None):
    return windows(text, torch.randint(len(text) - LENGTH, (rows,), generator=generator))


def loss_on(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def bits_per_byte(model, text):
    ids = windows(text, torch.linspace(0, len(text) - LENGTH, SCORED_ROWS, dtype=torch.float64).long())
    return fmean(loss_on(model, batch).item() for batch in ids.split(64)) / math.log(2)


class Plain:
    """Fine-tuning, with the schedule and the clipping of `fastweights train`. The others change its parts."""

    def __init__(self, model, rate, strength=None, optimizer="adamw"):
        self.model, self.strength = model, strength
        self.optimizer = make_optimizer(optimizer, model, rate)

    def leave(self, text):
        """The last sight of a domain's text."""

    def batch(self, text, generator):
        return draw(text, ROWS, generator)

    def loss(self, ids, step):
        return loss_on(self.model, ids)

    def step(self, step):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def learn(self, text, steps, seed):
        schedule = get_wsd_schedule(self.optimizer, steps // 20, steps // 2, steps, decay_type="linear")
        generator = torch.Generator().manual_seed(seed)  # Every method gets the same batches.
        for step in range(steps):
            self.loss(self.batch(text, generator), step).backward()
            self.step(step)
            self.optimizer.zero_grad()
            schedule.step()


class Joint(Plain):
    def batch(self, texts, generator):
        return torch.cat([draw(texts[i], 1, generator) for i in torch.randint(len(texts), (ROWS,))])


class Primed(Plain):
    """M3 did not train the first stage, so its memories are filled from that text at a rate of zero."""

    def leave(self, text):
        if not self.optimizer.state:
            (group,) = self.optimizer.param_groups
            group["initial_lr"], group["lr"] = group["lr"], 0.0
            for step in range(4 * group["period"]):
                loss_on(self.model, draw(text, ROWS)).backward()
                self.step(step)
                self.optimizer.zero_grad()


class Periods(Plain):
    """Equation 71: level i of each continuum steps once in `strength`**i steps, on its summed gradients."""

    def leave(self, text):
        continua = [x for x in self.model.modules() if isinstance(x, ContinuumMemory)]
        self.slow = [
            (weight, self.strength**i, torch.zeros_like(weight))
            for continuum in continua
            for i, level in enumerate(continuum.levels)
            for weight in level.parameters()
        ]

    def step(self, step):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for weight, period, total in self.slow:
            total += weight.grad
            weight.grad = None
            if (step + 1) % period == 0:
                weight.grad = total.clone()
                total.zero_()
        self.optimizer.step()


class EWC(Plain):
    """Online EWC. The diagonal Fisher information is summed over domains, from single rows' gradients."""

    fisher = None

    def leave(self, text):
        self.weights = list(self.model.parameters())
        self.anchors = [weight.detach().clone() for weight in self.weights]
        self.fisher = self.fisher or [torch.zeros_like(weight) for weight in self.weights]
        for row in draw(text, SURVEYED_ROWS).split(1):
            gradients = torch.autograd.grad(loss_on(self.model, row), self.weights, materialize_grads=True)
            torch._foreach_addcmul_(self.fisher, gradients, gradients, LENGTH / SURVEYED_ROWS)

    @torch.no_grad()
    def step(self, step):
        for weight, anchor, fisher in zip(self.weights, self.anchors, self.fisher, strict=True):
            weight.grad.add_(self.pull(weight, weight - anchor, fisher), alpha=self.strength)
        super().step(step)

    def pull(self, weight, moved, fisher):
        return fisher * moved


def add_covariances(totals, model, text):
    """Adds those of each linear layer's inputs and of its errors, scaled to a mean eigenvalue of 1."""
    sums = {}

    def add(key, x):
        x = x.detach().flatten(0, -2)
        sums[key] = sums.get(key, 0) + x.T @ x

    def watch(layer, inputs, output):
        add((layer.weight, "inputs"), inputs[0])
        output.register_hook(partial(add, (layer.weight, "errors")))

    hooks = [x.register_forward_hook(watch) for x in model.modules() if isinstance(x, nn.Linear)]
    for ids in draw(text, SURVEYED_ROWS).split(ROWS):
        loss_on(model, ids).backward()
    model.zero_grad()
    for hook in hooks:
        hook.remove()
    return {key: totals.get(key, 0) + x / x.diagonal().mean() for key, x in sums.items()}


class Penalised(EWC):
    """Definition 1: a linear layer's earlier pairs stay in its objective, as the covariances of both sides.

    This is EWC with Kronecker factors, scaled to the trace of the diagonal that they replace.
    """

    covariances = None

    def leave(self, text):
        super().leave(text)
        self.covariances = add_covariances(self.covariances or {}, self.model, text)

    def pull(self, weight, moved, fisher):
        if (weight, "inputs") not in self.covariances or weight is self.model.embed_tokens.weight:
            return super().pull(weight, moved, fisher)
        inputs, errors = self.covariances[weight, "inputs"], self.covariances[weight, "errors"]
        return errors @ moved @ inputs * (fisher.sum() / inputs.trace() / errors.trace())


class Preconditioned(Plain):
    """A linear layer's steps are multiplied by (1 + s) (I + s C)⁻¹, as in recursive least squares.

    s is the strength, and C the covariance of its earlier inputs, or on the other side of its errors.
    """

    def __init__(self, *arguments, sides=("inputs", "errors")):
        super().__init__(*arguments)
        self.sides, self.covariances, self.roots = sides, {}, {}

    def leave(self, text):
        self.covariances = add_covariances(self.covariances, self.model, text)
        for (weight, side), covariance in self.covariances.items():
            if side in self.sides:
                values, vectors = torch.linalg.eigh(covariance)
                scales = (1 + self.strength) / (1 + self.strength * values.clamp(min=0))
                self.roots[weight, side] = vectors * scales.sqrt() @ vectors.T

    def scaled(self, weight, x):
        x = x @ self.roots[weight, "inputs"]
        return self.roots[weight, "errors"] @ x if "errors" in self.sides else x

    @torch.no_grad()
    def step(self, step):
        """Half of the preconditioner goes before AdamW and half after, so that the step still descends."""
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        before = {weight: weight.clone() for weight, side in self.roots if side == "inputs"}
        for weight in before:
            weight.grad = self.scaled(weight, weight.grad)
        self.optimizer.step()
        for weight, old in before.items():
            weight.copy_(old + self.scaled(weight, weight - old))


class Replay(Plain):
    """It keeps all earlier text, and adds as many rows of that to a step as `Dreaming` adds of dreams."""

    earlier = ()

    def leave(self, text):
        self.earlier = *self.earlier, text

    def loss(self, ids, step):
        old = torch.cat([draw(text, EXTRA_ROWS // len(self.earlier)) for text in self.earlier])
        return loss_on(self.model, ids) + self.strength * loss_on(self.model, old)


class Dreaming(Plain):
    def leave(self, text):
        self.dreams = Dreams(self.model, length=LENGTH, rows=EXTRA_ROWS, seed=int(torch.randint(2**31, ())))

    def loss(self, ids, step):
        return loss_on(self.model, ids) + self.strength * self.dreams.loss(self.model, step)


class Method(NamedTuple):
    make: object
    rates: dict  # by strength
    steps: int = STEPS


METHODS = {
    "adamw": Method(Plain, {None: (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3)}),
    "adamw-twice": Method(Plain, {None: (5e-4, 1e-3, 2e-3, 4e-3)}, 2 * STEPS),
    "muon": Method(partial(Plain, optimizer="muon"), {None: (2e-3, 4e-3, 8e-3, 16e-3)}),
    "m3": Method(partial(Primed, optimizer="m3"), {None: (2.5e-5, 5e-5, 1e-4, 2e-4)}),
    "delta-gd": Method(partial(Plain, optimizer="delta-gd"), {None: (0.25, 0.5, 1.5, 6, 100)}),
    "delta-momentum": Method(
        partial(Plain, optimizer="delta-momentum"), {None: (0.03, 0.06, 0.12, 0.24, 0.48)}
    ),
    "periods": Method(Periods, {2: (2e-3, 4e-3, 8e-3), 4: (2e-3, 4e-3, 8e-3)}),
    "rls": Method(partial(Preconditioned, sides=["inputs"]), {1: (2e-3, 4e-3, 8e-3), 10: (2e-3, 4e-3)}),
    "rls-both-sides": Method(Preconditioned, {1: (2e-3, 4e-3, 8e-3), 10: (1e-3, 3e-3, 6e-3)}),
    "kronecker": Method(Penalised, {1: (8e-3,), 3: (8e-3,), 10: (8e-3,), 30: (8e-3,)}),
    "ewc": Method(
        EWC,
        {
            0.1: (8e-3,),
            1: (8e-3,),
            3: (4e-3, 8e-3, 16e-3),
            10: (2e-3, 4e-3, 8e-3, 16e-3),
            30: (8e-3,),
            100: (8e-3,),
        },
    ),
    "ewc-twice": Method(EWC, {10: (2e-3, 4e-3, 8e-3), 30: (4e-3, 8e-3)}, 2 * STEPS),
    "dreams": Method(
        Dreaming,
        {
            0.1: (6e-3,),
            0.3: (4e-3, 6e-3, 8e-3),
            0.6: (4e-3, 6e-3),
            1: (1e-3, 2e-3, 4e-3, 6e-3, 8e-3),
            3: (8e-3,),
        },
    ),
    "replay": Method(Replay, {0.1: (6e-3,), 0.3: (4e-3, 6e-3), 0.6: (2e-3, 4e-3), 1: (4e-3, 8e-3)}),
}


class Point(NamedTuple):
    """Means over domains, in bits per byte, and the processor's seconds for the later stages."""

    learned: float  # of the two later domains, each just after its stage
    forgotten: float  # the rise of the two earlier domains, from just after their stages to the end
    final: float
    seconds: float


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    order: tuple
    model: str

    def text(self, name, part="train"):
        return domain(self.data, name)[part]

    def scores(self, model, names):
        return {
            part: {x: bits_per_byte(model, self.text(x, part)) for x in names} for part in ("valid", "test")
        }

    def stored(self, name, compute):
        if not (file := self.out / f"{self.model} {' '.join(self.order)} {name}.json").exists():
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_bytes())

    def first_stage(self, seed):
        """AdamW trains it once, for all methods."""
        torch.manual_seed(seed)
        model = build(preset("tiny", **SIZES | MODELS[self.model]))
        if (file := self.out / f"{self.model} {self.order[0]} {seed}.safetensors").exists():
            load_model(model, file)
        else:
            Plain(model, FIRST_RATE).learn(self.text(self.order[0]), FIRST_STEPS, seed)
            save_model(model, file)
        torch.manual_seed(seed)
        return model

    def run(self, name, rate, strength, seed):
        make, _, steps = METHODS[name]
        model = self.first_stage(seed)
        stages = [self.stored(f"first {seed}", lambda: self.scores(model, self.order))]
        method, seconds = make(model, rate, strength), 0
        for stage, scored in ((1, self.order[1:2]), (2, self.order)):
            began = time.process_time()
            method.leave(self.text(self.order[stage - 1]))
            method.learn(self.text(self.order[stage]), steps, 100 * stage + seed)
            seconds += time.process_time() - began
            stages.append(self.scores(model, scored))
        return {"stages": stages, "seconds": seconds}

    def point(self, name, rate, strength, seed, part):
        run = self.stored(f"{name} {rate:g} {strength} {seed}", partial(self.run, name, rate, strength, seed))
        learned = [stage[part][x] for stage, x in zip(run["stages"], self.order, strict=True)]
        final = [run["stages"][-1][part][x] for x in self.order]
        return Point(
            fmean(learned[1:]), fmean(final[:-1]) - fmean(learned[:-1]), fmean(final), run["seconds"]
        )

    def curve(self, name, seed):
        """The test scores of the settings that validation chooses, the best learner first."""
        tried = {
            self.point(name, rate, strength, 0, "valid"): (rate, strength)
            for strength, rates in METHODS[name].rates.items()
            for rate in rates
        }
        return sorted(self.point(name, *tried[point], seed, "test") for point in lower_hull(tried))

    def joint(self, seed):
        """The final test score after as many later steps on all the domains, at the rate that is best."""

        def run(rate, seed):
            model = self.first_stage(seed)
            Joint(model, rate).learn([self.text(x) for x in self.order], 2 * STEPS, seed)
            return self.scores(model, self.order)

        def final(rate, seed, part):
            return fmean(self.stored(f"joint {rate:g} {seed}", partial(run, rate, seed))[part].values())

        return final(min((2e-3, 4e-3, 8e-3), key=lambda rate: final(rate, 0, "valid")), seed, "test")


def lower_hull(points):
    """Those that forget less than all that learn better, and than the line between any two others."""
    hull = []
    for point in sorted(x for x in points if math.isfinite(x.final)):
        if not hull or point.forgotten < hull[-1].forgotten:
            while len(hull) > 1 and forgotten_at([hull[-2], point], hull[-1].learned) <= hull[-1].forgotten:
                hull.pop()
            hull.append(point)
    return hull


def forgotten_at(curve, learned):
    """Linear between a curve's points. NaN if none learns so well, and the last one's if all learn better."""
    return np.interp(learned, [x.learned for x in curve], [x.forgotten for x in curve], left=math.nan)


def report(curves, joint):
    """`curves` holds, for each method, a curve for each seed."""

    def forgotten(seeds, margin):
        levels = [curve[0].learned + margin for curve in curves["adamw"]]
        bound = any(curve[-1].learned < level for curve, level in zip(seeds, levels, strict=True))
        return np.array(list(map(forgotten_at, seeds, levels))), "≤ " * bound

    rows = []
    for name, seeds in curves.items():
        cells = []
        for margin in MARGINS:
            (ours, sign), (adamw, _) = forgotten(seeds, margin), forgotten(curves["adamw"], margin)
            cell = f"{sign}{ours.mean():.3f} ± {np.ptp(ours) / 2:.3f} ({ours.mean() / adamw.mean():.2f})"
            cells.append("–" if np.isnan(ours).any() else cell)
        best = [fmean(min(getattr(x, key) for x in curve) for curve in seeds) for key in ("learned", "final")]
        seconds = fmean(x.seconds for curve in seeds for x in curve)
        rows.append([name, *cells, *(f"{x:.3f}" for x in best), f"{seconds:.1f}"])
    margins = [f"forgotten at +{margin:g}" for margin in MARGINS]
    print_table(["method", *margins, "best learned", "best final", "seconds"], rows)
    print(f"\n± is half the range of the seeds, and in brackets is the share of AdamW's. Joint: {joint:.3f}")


def plot(curves, file):
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, seeds) in enumerate(curves.items()):
        learned, forgotten, *_ = np.mean(seeds, 0).T
        style = {"color": f"C{index}", "linestyle": "-" if index < 10 else "--"}
        axes.plot(
            learned,
            forgotten,
            marker=".",
            label=name,
            linewidth=1 + 2 * (name in ("adamw", "dreams")),
            **style,
        )
    axes.set(xlabel="bits per byte on a new domain, just after it", ylabel="bits per byte forgotten")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", choices=MODELS, default="mag")
    parser.add_argument("--order", nargs=3, choices=DOMAINS, default=DOMAINS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, metavar="NAME", help="besides adamw")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    workload.start_kernels()
    study, seeds = (
        Study(arguments.data, arguments.out, tuple(arguments.order), arguments.model),
        range(arguments.seeds),
    )
    names = arguments.methods
    if names is None:
        names = [name for name in METHODS if name != "periods" or arguments.model == "hope"]
    curves = {name: [study.curve(name, seed) for seed in seeds] for name in ["adamw", *names]}
    report(curves, fmean(map(study.joint, seeds)))
    plot(curves, arguments.out / f"{arguments.model} {' '.join(arguments.order)}.png")


if __name__ == "__main__":
    main()
