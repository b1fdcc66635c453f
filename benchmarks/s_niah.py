"""The paper's S-NIAH table. One model of each kind learns all three tasks, on texts of 256 bytes or fewer.

python benchmarks/s_niah.py DATA --out runs/evidence
python benchmarks/s_niah.py DATA --out runs/evidence --models unguided --seeds 0 1 2 --lengths 16K
"""

from experiments import Experiments, parser, print_table, settings

SIZES = settings(
    hidden_size=128, num_hidden_layers=1, chunk_size=32, convolution_size=16, intermediate_size=96
)
RECIPE = (
    "--task uuid --task number --task uuid --task passkey --task uuid --task passkey-text "
    f"--steps 1800 --curriculum 160,160 --length 256 --batch-size 12 --learning-rate 0.005 {SIZES}"
)
TITANS = settings(window_size=32, memory_depth=1)
HOPE = "--model hope " + settings(continuum_periods="[32,64]", memory_expansion=1)
MUON = "--optimizer muon --learning-rate 0.01 --validate-every 400"
UNGUIDED = "--guide 0 --write-cost 0.002"
# Near misses teach the gates to stay closed. There is one head, as the cost closes spare ones for good.
LONGER = "--steps 2000 --task passkey-near-miss --batch-size 14 --set memory_heads=1"
MODELS = {
    **{variant: f"{RECIPE} --variant {variant} {TITANS}" for variant in ("mac", "mag", "mal", "lmm")},
    "hope": f"{RECIPE} {HOPE} --set continuum_gated=false",
    "hope-gated": f"{RECIPE} {HOPE} {MUON} --steps 2200",
    # One block of attention cannot copy a string.
    "window": f"{RECIPE} --variant window {TITANS} --set num_hidden_layers=2",
    "full": f"{RECIPE} {MUON} --steps 2400 --variant full " + settings(hidden_size=96, num_hidden_layers=2),
    "unguided": f"{RECIPE} {TITANS} {MUON} {LONGER} {UNGUIDED}",
    # Four facts need longer texts, and a convolution that reaches from a value back to its key.
    "keys": "--task multikey --task multikey --task multikey --task overwrite "
    f"--steps 6400 --curriculum 256,256 --length 320 --batch-size 8 {MUON} --guide 0 --write-cost 0.001 "
    f"{SIZES} {TITANS} " + settings(num_attention_heads=2, convolution_size=20),
}
OTHER_TASKS = {"keys": "--task multikey --task overwrite"}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--seeds", type=int, nargs="+", default=[0])
    options.add_argument("--lengths", default="2K,4K,8K,16K")
    options.add_argument("--samples", type=int, default=50)
    arguments = options.parse_args()
    runs, rows = Experiments(arguments), []
    for model in arguments.models:
        for seed in arguments.seeds:
            metrics = runs.train(name := f"s-niah-{model}-{seed}", f"{MODELS[model]} --seed {seed}")
            asked = (
                f"{OTHER_TASKS.get(model, '')} --lengths {arguments.lengths} --samples {arguments.samples}"
            )
            scores = runs.evaluate(name, "needle", asked, f"{arguments.lengths}-{arguments.samples}")[
                "scores"
            ]
            cells = ", ".join("{task} {length}: {accuracy:.0%}".format_map(score) for score in scores)
            rows.append([model, seed, metrics["parameters"], metrics["seconds"], cells])
    print_table(["model", "seed", "parameters", "seconds", "exact"], rows)
