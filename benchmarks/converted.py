"""A converted model beside its base and its controls, on texts that it never saw.

    python benchmarks/converted.py DATA MEMORY --out runs/converted --parts gap slots long facts speed

MEMORY is the folder that `fastweights convert` wrote, with its control. The parts:

    gap     the closing table of `convert`, at 8K tokens, on novels and on PEPs
    slots   with slots at 32K, against the base with a window of all its positions
    long    the gain over the window after 256K tokens, against that on the same tokens read as texts of 8K
    facts   40 invented facts in 32K tokens, through `generate`
    speed   reading a prompt and decoding a token, against the base. Run it on a quiet machine.
"""

import copy
import json
import math
import random
import statistics
import tarfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from experiments import needed, novels_archive, parser, print_table
from planted_facts import make_facts, plant

from fastweights.pretrained.adapter.file import StoredMemory
from fastweights.pretrained.context import CachedContext
from fastweights.pretrained.conversion import report
from fastweights.pretrained.conversion.report import BOTH, FULL, MEMORY, WINDOW, losses
from fastweights.pretrained.conversion.run import CONTROL
from fastweights.pretrained.loading import encode, load_named

PARTS = ("gap", "slots", "long", "facts", "speed")
K = 1024


def documents(data: Path, kind: str, split: str) -> dict[str, str]:
    """The "novels" or "PEPs" of one split, by name."""
    peps = partial(needed, data / "peps/peps.tar.xz", "https://github.com/python/peps")
    with tarfile.open(novels_archive(data) if kind == "novels" else peps()) as archive:
        files = [file for file in archive if file.isfile() and Path(file.name).parent.name == split]
        texts = {Path(file.name).stem: archive.extractfile(file).read().decode("utf-8-sig") for file in files}
    return {name: texts[name].replace("\r\n", "\n") for name in sorted(texts)}


def kept(folder: Path, name: str, measure: Callable[[], object]):
    """The result of `measure`, which runs only once."""
    if not (file := folder / f"{name}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_bytes())


class Study:
    def __init__(self, arguments) -> None:
        self.split, memory = "valid" if arguments.validation else "test", StoredMemory.read(arguments.memory)
        self.kept = partial(kept, arguments.out / f"{self.split}-{arguments.dtype}")
        self.base, self.tokenizer = load_named(memory.base.name, "cpu", arguments.dtype)
        makers = report.variants(
            self.base, self.tokenizer, memory, StoredMemory.read(arguments.memory / CONTROL)
        )
        self.models = {name: cache(make) for name, make in makers.items()}
        self.window, self.most = memory.settings["window"], arguments.texts
        self.texts = {kind: documents(arguments.data, kind, self.split) for kind in ("novels", "PEPs")}

    def starts(self, kind: str, count: int) -> dict[str, torch.Tensor]:
        """The first `count` tokens of each text that has as many."""
        each = {name: encode(self.tokenizer, text[: 8 * count]) for name, text in self.texts[kind].items()}
        long = [(name, torch.tensor(ids[:count])) for name, ids in each.items() if len(ids) >= count]
        return dict(long[: self.most])

    def loss(self, variant: str, name: str, ids: torch.Tensor) -> tuple[float, int]:
        """The mean loss beyond the first window, and the cache's bytes."""

        def measure() -> tuple[float, int]:
            each, size = losses(self.models[variant](), ids)
            return each[self.window :].mean().item(), size

        return self.kept(f"{name} {len(ids)} {variant}", measure)

    def gap(self) -> None:
        for kind in self.texts:
            texts, scores = self.starts(kind, 8 * K), {}
            by_text = {name: {v: self.loss(v, name, ids) for v in self.models} for name, ids in texts.items()}
            for variant in self.models:
                each, sizes = zip(*(own[variant] for own in by_text.values()), strict=True)
                scores[variant] = report.Score(math.exp(statistics.mean(each)), max(sizes))
            print(
                f"\n{len(texts)} {kind}",
                report.Report(scores, len(texts) * (8 * K - 1 - self.window)),
                sep="\n",
            )
            for name, own in by_text.items():
                closed = (own[WINDOW][0] - own[MEMORY][0]) / (own[WINDOW][0] - own[FULL][0])
                print(f"{name}: the memory closes {closed:.0%}", flush=True)

    def slots(self) -> None:
        def with_own_window(ids: torch.Tensor) -> float:
            context, parts = CachedContext(self.base, self.base.config.max_position_embeddings), []
            for inputs, targets in zip(
                *(x.split(context.piece_tokens) for x in (ids[:-1], ids[1:])), strict=True
            ):
                parts.append(
                    F.cross_entropy(context.read(inputs[None], len(inputs))[0], targets, reduction="none")
                )
            return torch.cat(parts)[self.window :].mean().item()

        rows = []
        for kind, count in (("novels", 32 * K), ("PEPs", 16 * K)):  # No PEP has 32K tokens.
            for name, ids in self.starts(kind, count).items():
                own = self.kept(f"{name} {count} own window", partial(with_own_window, ids))
                rows.append(
                    [name, count, *(f"{math.exp(x):.2f}" for x in (own, self.loss(BOTH, name, ids)[0]))]
                )
        print_table(["text", "tokens", "the base's own window", BOTH], rows)

    def long(self) -> None:
        ids = torch.tensor(
            encode(self.tokenizer, "\n\n".join(self.texts["novels"].values())[: 1300 * K])[: 256 * K]
        )
        assert len(ids) == 256 * K

        @torch.no_grad()
        def after_all() -> float:
            model, tail, parts = self.models[MEMORY](), ids[-24 * K :], []
            cache = model(ids[None, : -len(tail)], logits_to_keep=1).cache
            for text in tail.split(8 * K):
                logits = (model(piece[None], cache=cache).logits[0].float() for piece in text.split(K))
                targets = F.pad(text[1:], (0, 1), value=-100).split(K)
                each = [
                    F.cross_entropy(*pair, reduction="none") for pair in zip(logits, targets, strict=True)
                ]
                parts.append(torch.cat(each)[self.window : -1])
            return torch.cat(parts).mean().item()

        texts = {f"end {n}": text for n, text in enumerate(ids[-24 * K :].split(8 * K))}
        window, fresh = (
            statistics.mean(self.loss(v, *text)[0] for text in texts.items()) for v in (WINDOW, MEMORY)
        )
        scores = {WINDOW: window, "as texts of 8K": fresh, "after all before": self.kept("long", after_all)}
        rows = [[name, f"{math.exp(x):.2f}", f"{1 - math.exp(x - window):.1%}"] for name, x in scores.items()]
        print_table(["the last 24K of 256K tokens", "perplexity", "gain"], rows)

    def facts(self) -> None:
        def right(variant: str, ids: torch.Tensor, facts: list) -> list[int]:
            model, counts = self.models[variant](), {"same": 0, "other": 0}
            with torch.no_grad():
                read = model(ids[None], logits_to_keep=1).cache
            for fact in facts:
                for wording in counts:
                    asked = torch.tensor(encode(self.tokenizer, f" {getattr(fact, wording)}"))
                    prompt = torch.cat([ids, asked])[None]
                    made = model.generate(
                        prompt,
                        attention_mask=torch.ones_like(prompt),
                        cache=copy.deepcopy(read),
                        max_new_tokens=len(encode(self.tokenizer, fact.answer)) + 1,
                        do_sample=False,
                    )
                    before, found, after = self.tokenizer.decode(made[0, prompt.shape[1] :]).partition(
                        fact.answer
                    )
                    counts[wording] += bool(found) and not before and not after[:1].isalnum()
            return list(counts.values())

        rows = []
        for name, ids in self.starts("novels", 32 * K - 700).items():
            facts = make_facts(self.split, 40, rng := random.Random(name))
            # No fact is within the windows' easy reach of the questions.
            start, end = (self.tokenizer.decode(part) for part in (ids[:-K], ids[-K:]))
            ids = torch.tensor(encode(self.tokenizer, plant(start, facts, rng) + end + ".\n\n"))
            for variant in (BOTH, MEMORY):
                rows.append(
                    [
                        name,
                        len(ids),
                        variant,
                        *self.kept(f"{name} facts {variant}", partial(right, variant, ids, facts)),
                    ]
                )
        print_table(["text", "tokens", "model", "of 40, in the same words", "in others"], rows)

    def speed(self) -> None:
        @torch.no_grad()
        def timed(variant: str, ids: torch.Tensor) -> list[float]:
            model = self.models[variant]()
            model.generate(ids[None, :300], max_new_tokens=3)  # loads the kernels
            times = [time.perf_counter()]
            output = model(ids[None], logits_to_keep=1)
            times.append(time.perf_counter())
            size = report.cache_bytes(output.cache)
            for _ in range(32):
                output = model(output.logits.argmax(-1), cache=output.cache)
                times.append(time.perf_counter())
            prompt, *tokens = torch.tensor(times, dtype=torch.float64).diff().tolist()
            return [prompt, 1000 * statistics.median(tokens), size / 1e6]

        ids, rows, chosen = next(iter(self.starts("novels", 8 * K).values())), [], (FULL, MEMORY, BOTH)
        for count in (K // 2, 8 * K):
            each = {v: self.kept(f"speed {count} {v}", partial(timed, v, ids[:count])) for v in chosen}
            for variant, own in each.items():
                cells = (f"{x:.2f} ({base / x:.2f}×)" for x, base in zip(own, each[FULL], strict=True))
                rows.append([count, variant, *cells])
        print_table(["tokens", "model", "the prompt, s", "a token, ms", "the cache, MB"], rows)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("memory", type=Path, metavar="MEMORY")
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--texts", type=int, help="the most texts of each kind")
    options.add_argument("--dtype", default="bfloat16")
    arguments = options.parse_args()
    study = Study(arguments)
    for part in arguments.parts:
        getattr(study, part)()
