"""What a language model gains from the old text of a novel: by memory, by attention, and by counting n-grams.

    python benchmarks/novels.py DATA --out runs/novels --cases checkpoint checkpoint-window
    python benchmarks/novels.py DATA --out runs/novels --validation

The first command trains checkpoints/titans-novels again, and its control. The second runs the short trials.
Each model then reads the first 32K tokens of each test novel, or with --validation of each validation novel.
Call the script again to resume it.
"""

import json
import math
import shlex
import tarfile
from collections import Counter
from pathlib import Path

import torch
from experiments import fastweights, novels_archive, parser, print_table, settings
from torch import Tensor

from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.evals.settings import ModelChoice
from fastweights.pretrained.loading import encode

TOKENS, LONGEST_GRAM, FULL_CONTEXT = 32768, 3, 2048
RECIPE = f"--recipe {shlex.quote(str(Path(__file__).parents[1] / 'recipes/titans-novels.toml'))}"
# Wider feed-forward networks give the control as many parameters as the memories have.
CONTROL = f"{RECIPE} {settings(error_memory_size='null', intermediate_size=920)}"
LONG_RUNS = {
    "checkpoint": RECIPE,
    "checkpoint-window": f"{CONTROL} --variant window",
}
# A trial reads 1M tokens, so it tokenizes only some of the novels: those whose year ends in 1 or 5.
TRIAL = (
    "--glob *[15].txt --tokenizer bpe:2048 --optimizer muon --learning-rate 0.008 --steps 512 --length 256 "
    f"--batch-size 8 --carry 32 --held-out-share 0.002 --validate-every 0 {settings(memory_depth=1)}"
)
ONE_HEAD = settings(memory_heads=1)
TRIALS = {
    "window": "--variant window",
    "window-errors": f"--variant window {settings(error_memory_size=512)}",
    "full": f"--variant full --carry {FULL_CONTEXT // 256}",
    "mag": "",
    "mag-errors": settings(error_memory_size=512),
    "mag-bytes": "--tokenizer bytes",
    "mag-short-samples": "--carry 1",
    "mag-one-head": ONE_HEAD,
    "mag-one-head-without-decay": f"{ONE_HEAD} {settings(memory_decay='false')}",
    "mag-one-head-long-gradients": f"{ONE_HEAD} --length 2048 --batch-size 1 --carry 4",
    "mag-wide-head": f"{ONE_HEAD} {settings(memory_head_size=256, intermediate_size=256)}",
}
CASES = LONG_RUNS | {name: f"{TRIAL} {options}" for name, options in TRIALS.items()}


def unpacked(data: Path, folder: Path) -> Path:
    if not folder.exists():
        with tarfile.open(novels_archive(data)) as novels:
            novels.extractall(draft := folder.with_suffix(".draft"), filter="data")
        draft.rename(folder)
    return folder


def evaluated(run: Path, novels: Path) -> dict:
    if not (file := run / novels.name / "perplexity.json").exists():
        # Full attention sees as much as it was trained on.
        window = ["--window", FULL_CONTEXT] * run.name.endswith("full")
        fastweights("eval", "perplexity", run, novels, "--max-tokens", TOKENS, "--out", file.parent, *window)
    return json.loads(file.read_bytes())


def experts(model: EvaluatedModel, novels: Path) -> tuple[Tensor, Tensor]:
    """Each token's probability by the model, and by the novel's own n-grams so far for each n.

    The second result is how often each n-gram's context had been seen, `[tokens, LONGEST_GRAM]`.
    """
    own, hits, seen = [], [], []
    for file in sorted(novels.iterdir()):
        ids = encode(model.tokenizer, file.read_text("utf-8-sig"))[:TOKENS]
        own += model.token_losses([ids])
        grams, contexts = Counter(), Counter()
        for t, token in enumerate(ids):
            before = [(n, *ids[max(0, t - n) : t]) for n in range(LONGEST_GRAM)]
            hits.append([grams[context, token] for context in before])
            seen.append([contexts[context] for context in before])
            grams.update((context, token) for context in before)
            contexts.update(before)
    hits, seen = torch.tensor(hits).float(), torch.tensor(seen).float()
    return torch.column_stack([(-torch.cat(own)).exp(), hits / seen.clamp(min=1)]), seen


def with_counts(run: Path, fitting: Path, scored: Path) -> float:
    """The perplexity of the model mixed with n-gram counts. The mixture's weights depend on those counts."""
    model = EvaluatedModel(ModelChoice(name=str(run)))
    weights = torch.nn.Linear(LONGEST_GRAM, LONGEST_GRAM + 1)

    def loss(probabilities: Tensor, seen: Tensor) -> Tensor:
        unseen = torch.nn.functional.pad(seen == 0, (1, 0))
        shares = weights(seen.log1p()).masked_fill(unseen, -math.inf).softmax(1)
        return -(shares * probabilities).sum(1).log().mean()

    examples, optimizer = experts(model, fitting), torch.optim.Adam(weights.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        loss(*examples).backward()
        optimizer.step()
    return loss(*(examples if scored == fitting else experts(model, scored))).exp().item()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(TRIALS))
    arguments = options.parse_args()
    torch.manual_seed(0)
    novels = unpacked(arguments.data, arguments.out / "novels")
    scored, rows = novels / ("valid" if arguments.validation else "test"), []
    for case in arguments.cases:
        run = arguments.out / case
        fastweights("train", novels / "train", "--out", run, "--resume", *shlex.split(CASES[case]))
        result = evaluated(run, scored)
        gains = {band["below"]: band["short_past"]["gain"] for band in result["by_position"]}
        shares = result["short_past"]["gain"], gains[2048], gains[8192], gains[TOKENS]
        scores = f"{result['perplexity']:.2f}", f"{result['bits_per_byte']:.3f}"
        rows.append([case, f"{result['model']['parameters']:,}", *scores, *(f"{s:.1%}" for s in shares)])
        if case.endswith("window"):
            rows.append(
                [f"{case}, with n-gram counts", "", f"{with_counts(run, novels / 'valid', scored):.2f}"]
            )
    bands = "1K to 2K", "4K to 8K", "16K to 32K"
    print_table(["Case", "Parameters", "Perplexity", "Bits per byte", "Gain from older text", *bands], rows)


if __name__ == "__main__":
    main()
