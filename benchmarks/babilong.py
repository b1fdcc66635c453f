"""BABILong after training on short contexts, in GPT-2's tokens, which BABILong's lengths count.

python benchmarks/babilong.py DATA --out runs/evidence
"""

from shlex import quote

from experiments import Experiments, correct, parser, print_table, settings

COMMON = "--tokenizer openai-community/gpt2 --batch-size 24 --learning-rate 0.005 "
COMMON += settings(window_size=16, chunk_size=16, convolution_size=8, intermediate_size=64)
# Each model's tasks, and its recipe.
MODELS = {
    "qa1": (
        ["qa1"],
        "--steps 900 --curriculum 48,80 --length 128 "
        + settings(hidden_size=32, num_hidden_layers=1, num_attention_heads=1),
    ),
    "all": (
        ["qa1", "qa2", "qa2", "qa3", "qa4", "qa5"],
        "--steps 1500 --curriculum 96,128 --length 192 --batch-size 18 --optimizer muon --learning-rate 0.01 "
        "--guide 0 --write-cost 0.005 "
        + settings(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, memory_depth=1),
    ),
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--model", choices=MODELS, default="qa1")
    options.add_argument("--seeds", type=int, nargs="+", default=[0])
    options.add_argument("--lengths", default="4K,64K")
    arguments = options.parse_args()
    runs, rows, (tasks, recipe) = Experiments(arguments), [], MODELS[arguments.model]
    chosen = " ".join([f"--babi {quote(str(arguments.data / 'babi'))}", *(f"--task {t}" for t in tasks)])
    for seed in arguments.seeds:
        name = f"babilong-{arguments.model}-{seed}"
        metrics = runs.train(name, f"{COMMON} {recipe} {chosen} --seed {seed}")
        for label, more in (
            (arguments.lengths, f"--lengths {arguments.lengths}"),
            ("off", "--lengths 4K --no-writes"),
        ):
            for score in runs.evaluate(name, "babilong", f"{chosen} {more}", label)["scores"]:
                run = [seed, metrics["parameters"], metrics["seconds"], label != "off"]
                rows.append([*run, score["task"], score["length"], correct(score)])
    print_table(["seed", "parameters", "seconds", "writes", "task", "tokens", "exact"], rows)
