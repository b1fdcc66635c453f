"""Other models on the demo's recall task, with their writes on and off.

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

STEPS, SAMPLES, SEED = 1000, 20, 0
MODELS = {
    "minibatch": dict(variant="mag", memory_rule="minibatch"),
    # Each period must end inside a training text.
    "hope": dict(model="hope", continuum_periods=[16, 32, 64]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 8192])
    arguments = parser.parse_args()
    name, lengths = arguments.model, arguments.lengths

    set_seed(SEED)
    model = build(preset("tiny", **SIZES, **MODELS[name]))
    train_recall(model, RecallTask(filler_text("train"), GAP, near_misses=True), STEPS, SEED, name)
    task = RecallTask(filler_text("validation"), GAP)
    counts = {name: list(recall_by_length(model, task, lengths, SAMPLES, SEED))}
    with fw.writes_disabled(model):
        counts["writes off"] = list(recall_by_length(model, task, lengths, SAMPLES, SEED))
    print(recall_table(counts, lengths, SAMPLES))
