"""What a language model gains from the old text of a novel: by memory, by attention, and by counting n-grams.

    python benchmarks/novels.py DATA --out runs/novels --validation --cases window window-errors

Every case has as many parameters, and trains on the same samples. It then reads the first 32K tokens of each
test novel, or with --validation of each validation novel. Call the script again to resume it.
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

from fastweights.evals.model import EvaluatedModel, ModelChoice
from fastweights.pretrained.loading import encode

TOKENS, LONGEST_GRAM = 32768, 3
# A sample is 8,192 tokens long, so that a memory trains with old text in it.
TRAINING = (
    "--tokenizer bpe:2048 --optimizer muon --learning-rate 0.008 --length 256 --batch-size 8 --carry 32 "
    "--held-out-share 0.002 --validate-every 0"
)
CASES = {
    "window": "--variant window",
    "window-errors": f"--variant window {settings(error_memory_size=512)}",
    "mag": settings(memory_depth=1),
    "mag-one-head": settings(memory_depth=1, memory_heads=1),
    "mag-errors": settings(memory_depth=1, error_memory_size=512),
    "full": "--variant full",
}


def unpacked(data: Path, folder: Path) -> Path:
    if not folder.exists():
        with tarfile.open(novels_archive(data)) as novels:
            novels.extractall(draft := folder.with_suffix(".draft"), filter="data")
        draft.rename(folder)
    return folder


def evaluated(run: Path, novels: Path) -> dict:
    if not (file := run / novels.name / "perplexity.json").exists():
        # Full attention sees as much as it was trained on.
        window = ["--window", 8192] * run.name.startswith("full")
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
    model = EvaluatedModel.load(ModelChoice(str(run)))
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
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--steps", type=int, default=512, help="each has 2,048 tokens")
    arguments = options.parse_args()
    torch.manual_seed(0)
    novels = unpacked(arguments.data, arguments.out / "novels")
    scored, rows = novels / ("valid" if arguments.validation else "test"), []
    for case in arguments.cases:
        run = arguments.out / f"{case}-{arguments.steps}"
        training = shlex.split(f"{TRAINING} {CASES[case]} --steps {arguments.steps} --resume")
        fastweights("train", novels / "train", "--out", run, *training)
        result = evaluated(run, scored)
        gains = {band["below"]: band["short_past"]["gain"] for band in result["by_position"]}
        shares = result["short_past"]["gain"], gains[2048], gains[8192], gains[TOKENS]
        size, perplexity = result["model"]["parameters"], result["perplexity"]
        rows.append([case, f"{size:,}", f"{perplexity:.2f}", *(f"{share:.1%}" for share in shares)])
        if case == "window":
            rows.append(
                ["window, with n-gram counts", "", f"{with_counts(run, novels / 'valid', scored):.2f}"]
            )
    header = [
        "Case",
        "Parameters",
        "Perplexity",
        "Gain from older text",
        "1K to 2K",
        "4K to 8K",
        "16K to 32K",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
