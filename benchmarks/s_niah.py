"""The paper's S-NIAH table. One model of each kind learns all three tasks, on texts of 256 bytes or fewer.

python benchmarks/s_niah.py DATA --out runs/evidence
"""

from experiments import Experiments, parser, print_table, settings

RECIPE = (
    "--task uuid --task number --task uuid --task passkey --task uuid --task passkey-text "
    "--steps 1800 --curriculum 160,160 --length 256 --batch-size 12 --learning-rate 0.005 "
) + settings(hidden_size=128, num_hidden_layers=1, chunk_size=32, convolution_size=16, intermediate_size=96)
TITANS = settings(window_size=32, memory_depth=1)
MODELS = {
    **{variant: f"--variant {variant} {TITANS}" for variant in ("mac", "mag", "mal", "lmm")},
    "hope": "--model hope " + settings(continuum_periods="[32,64]", memory_expansion=1),
    # One block of attention cannot copy a string.
    **{name: f"--variant {name} {TITANS} --set num_hidden_layers=2" for name in ("window", "full")},
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--samples", type=int, default=50)
    arguments = options.parse_args()
    runs, rows = Experiments(arguments), []
    for model in arguments.models:
        metrics = runs.train(name := f"s-niah-{model}", f"{RECIPE} {MODELS[model]}")
        scores = runs.evaluate(name, "needle", f"--samples {arguments.samples}", str(arguments.samples))[
            "scores"
        ]
        rows.append(
            [model, metrics["parameters"], metrics["seconds"], *(f"{s['accuracy']:.0%}" for s in scores)]
        )
    print_table(["model", "parameters", "seconds", *("{task} {length}".format_map(s) for s in scores)], rows)
