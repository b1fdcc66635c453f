"""BABILong after training on short contexts, in GPT-2's tokens, which BABILong's lengths count.

python benchmarks/babilong.py DATA --out runs/evidence
python benchmarks/babilong.py DATA --out runs/evidence --models qa2 qa3 qa4 qa5 --lengths 16K
"""

from itertools import product
from shlex import quote

from experiments import TRAINING_BOOKS, Experiments, correct, parser, print_table, settings

COMMON = f"--tokenizer openai-community/gpt2 {settings(window_size=16, chunk_size=16, convolution_size=8)}"
TWO_BLOCKS = "--guide-all --optimizer muon --learning-rate 0.01 --validate-every 200 " + settings(
    hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, memory_depth=1
)
TWO_BOOKS = ("american_adventures", "pride_and_prejudice")
# Each model's tasks, its recipe, and the books for its filler. qa1 teaches the first link of a chain.
MODELS = {
    "qa1": (
        "qa1",
        "--steps 900 --batch-size 24 --learning-rate 0.005 --curriculum 48,80 --length 128 "
        + settings(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1),
        TRAINING_BOOKS,
    ),
    "qa2": (
        "qa1 qa2 qa2 qa2",
        f"{TWO_BLOCKS} --steps 2000 --batch-size 32 --curriculum 56,56,80 --length 128",
        TWO_BOOKS,
    ),
    "qa3": (
        "qa1 qa3",
        f"{TWO_BLOCKS} --steps 600 --batch-size 16 --curriculum 160 --length 320",
        TWO_BOOKS,
    ),
    "qa4": ("qa4", f"{TWO_BLOCKS} --steps 1000 --batch-size 48 --curriculum 40,40,40 --length 96", TWO_BOOKS),
    "qa5": (
        "qa4 qa5 qa5",
        f"{TWO_BLOCKS} --steps 1000 --batch-size 33 --curriculum 56,80 --length 128",
        TWO_BOOKS,
    ),
}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=["qa1"])
    options.add_argument("--seeds", type=int, nargs="+", default=[0])
    options.add_argument("--lengths", default="4K,64K")
    arguments = options.parse_args()
    runs, rows, babi = Experiments(arguments), [], f"--babi {quote(str(arguments.data / 'babi'))}"
    for model, seed in product(arguments.models, arguments.seeds):
        name, (tasks, recipe, books) = f"babilong-{model}-{seed}", MODELS[model]
        chosen = " ".join(f"--task {task}" for task in tasks.split())
        training = f"{COMMON} {recipe} {babi} {chosen} --seed {seed}"
        metrics, asked = runs.train(name, training, books), f"{babi} --task {model}"
        for label, more in (
            (arguments.lengths, f"--lengths {arguments.lengths}"),
            ("off", "--lengths 4K --no-writes"),
        ):
            for score in runs.evaluate(name, "babilong", f"{asked} {more}", label)["scores"]:
                run = [seed, metrics["parameters"], metrics["seconds"], label != "off"]
                rows.append([*run, score["task"], score["length"], correct(score)])
    print_table(["seed", "parameters", "seconds", "writes", "task", "tokens", "exact"], rows)
