"""Whether SmolLM2-135M with an attached memory recalls a pass key from 64 times its window and more.

    python benchmarks/adapter.py DATA --out runs/adapter
    python benchmarks/adapter.py DATA --out runs/adapter --model small-window
    python benchmarks/adapter.py DATA --out runs/adapter --model from-block
    python benchmarks/adapter.py DATA --out runs/adapter --model in-heads

The control for recall is the same adapter with its writes off. That for language is an untrained adapter,
which is the base itself on each segment.
"""

import shlex
import tomllib
from pathlib import Path

from experiments import TRAINING_BOOKS, Experiments, correct, parser, print_table
from transformers import AutoModelForCausalLM

import fastweights as fw

RECIPE = Path(__file__).parents[1] / "recipes" / "adapter-passkey.toml"
FROM_RECIPE = f"--recipe {shlex.quote(str(RECIPE))}"
IN_HEADS = (
    "--base HuggingFaceTB/SmolLM2-135M --dtype bfloat16 --task passkey --task passkey-text "
    "--task passkey-near-miss --task passkey-near-miss --batch-size 8 --length 88 --steps 100 --guide 0 "
    "--optimizer adamw --learning-rate 0.01 --validation-tokens 1024 --validate-every 0 "
    "--set window=32 --set layers=[18,20,23] --set key_size=128"
)
SMALL = f"{FROM_RECIPE} --set window=32 --curriculum 88 --length 88 --steps 200 --validate-every 0"
# Each model's options, and the samples to ask at each length. The first is 64 windows.
MODELS = {
    "recipe": (FROM_RECIPE, {"32K": 100, "32772": 20, "256K": 20}),
    "small-window": (SMALL, {"2K": 30}),
    "from-block": (f"{SMALL} --set source=block", {}),
    "in-heads": (IN_HEADS, {}),
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--model", choices=MODELS, default="recipe")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    runs, name = Experiments(arguments), f"adapter-{arguments.model}-{arguments.seed}"
    changes, samples = MODELS[arguments.model]
    books = ("pride_and_prejudice",) if arguments.model == "in-heads" else TRAINING_BOOKS
    metrics = runs.train(name, f"{changes} --seed {arguments.seed}", books)

    cells = {length: f"--lengths {length} --samples {count}" for length, count in samples.items()}
    if arguments.model == "recipe":
        cells["32K-off"] = f"{cells['32K']} --no-writes"
    scores = {
        label: runs.evaluate(name, "needle", f"--task passkey-text --dtype bfloat16 {cell}", label)["scores"][
            0
        ]
        for label, cell in cells.items()
    }
    row = [name, metrics["parameters"], metrics["seconds"], f"{metrics['recall']['passkey-text']:.0%}"]
    print_table(
        ["model", "parameters", "training seconds", "training length", *scores],
        [[*row, *map(correct, scores.values())]],
    )

    if arguments.model == "recipe":
        recipe = tomllib.loads(RECIPE.read_text("utf-8"))
        base = AutoModelForCausalLM.from_pretrained(recipe["base"])
        fw.save_memory(fw.attach_memory(base, **recipe["set"]), arguments.out / "untrained")
        for each in (name, "untrained"):
            result = runs.evaluate(each, "perplexity", "--max-tokens 8192 --dtype bfloat16")
            print(f"{each}: perplexity {result['perplexity']:.3f}")
