"""A model on the demo's recall task, with their writes on and off.

    python benchmarks/recall.py hope

This scores the validation text, which leaves the demo's test text out of any choice made here.
"""

import argparse

from transformers import set_seed

import fastweights as fw
from fastweights.evals._demo import GAP, SIZES
from fastweights.evals._recall import recall_by_length
from fastweights.evals._recall_report import recall_table
from fastweights.models._presets import build, preset
from fastweights.training._recall_task import RecallTask, filler_text
from fastweights.training._recall_training import train_recall

STEPS, SAMPLES = 1000, 20
MODELS = {
    "mag": dict(variant="mag"),
    "minibatch": dict(variant="mag", memory_rule="minibatch"),
    # Each period must end inside a training text.
    "hope": dict(model="hope", continuum_periods=[16, 32, 64]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 8192])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    name, lengths, seed = arguments.model, arguments.lengths, arguments.seed

    set_seed(seed)
    model = build(preset("tiny", **SIZES, **MODELS[name]))
    train_recall(model, RecallTask(filler_text("train"), GAP, near_misses=True), STEPS, seed, name)
    task = RecallTask(filler_text("validation"), GAP)
    counts = {name: list(recall_by_length(model, task, lengths, SAMPLES, seed))}
    with fw.writes_disabled(model):
        off = {"writes off": list(recall_by_length(model, task, lengths[:2], SAMPLES, seed))}
    print(recall_table(counts, lengths, SAMPLES), recall_table(off, lengths[:2], SAMPLES), sep="\n\n")
