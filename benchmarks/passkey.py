"""A pass key in a held-out book, among other numbers, far past the training length.

python benchmarks/passkey.py DATA --out runs/evidence
python benchmarks/passkey.py DATA --out runs/evidence --seeds 0 --lengths 10M
python benchmarks/passkey.py DATA --out runs/evidence --model with-language --lengths 16K
"""

from experiments import Experiments, correct, parser, print_table, settings

from fastweights.lab.demo import SIZES

TASK, NEAR_MISSES = "--task passkey-text", "--task passkey-near-miss"
RECALL = "--steps 1500 --length 160 --batch-size 16 --learning-rate 0.01 --optimizer muon"
RECALL += " " + settings(**SIZES, intermediate_size=64)
LANGUAGE = "--steps 1000 --length 160 --learning-rate 0.01 --optimizer muon " + settings(
    **{**SIZES, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    intermediate_size=128,
    memory_depth=1,
)
MODELS = {
    "recall": (BEST := f"{RECALL} {TASK} {NEAR_MISSES} {NEAR_MISSES} {NEAR_MISSES}"),
    "without-near-misses": f"{RECALL} {TASK}",
    "without-guide": f"{BEST} --guide 0",
    "minibatch": f"{BEST} --set memory_rule=minibatch",
    "with-language": f"{LANGUAGE} --task text {TASK} --batch-size 16",
}
SAMPLES = {"16K": 100, "256K": 20, "2M": 20, "10M": 5}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--model", choices=MODELS, default="recall")
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options.add_argument("--lengths", nargs="+", choices=SAMPLES, default=["16K", "2M"])
    arguments = options.parse_args()
    runs, rows = Experiments(arguments), []
    for seed in arguments.seeds:
        name = f"passkey-{arguments.model}-{seed}"
        metrics = runs.train(name, f"{MODELS[arguments.model]} --seed {seed}")
        cells = {n: f"--lengths {n} --samples {SAMPLES[n]}" for n in arguments.lengths}
        cells["16K-off"] = "--lengths 16K --samples 100 --no-writes"
        scores = {
            n: runs.evaluate(name, "needle", f"{TASK} {cell}", n)["scores"][0] for n, cell in cells.items()
        }
        rows.append([seed, metrics["parameters"], metrics["seconds"], *map(correct, scores.values())])
        for label, more in (("on", ""), ("off", "--no-writes")) if metrics["bits_per_byte"] else ():
            bits = runs.evaluate(name, "perplexity", more, label)["bits_per_byte"]
            print(f"seed {seed}, writes {label}: {bits:.3f} bits per byte")
    print_table(["seed", "parameters", "training seconds", *scores], rows)
