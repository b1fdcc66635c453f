"""Hope on the demo's recall task, with its writes on and off.

python benchmarks/hope_recall.py
"""

import argparse

from transformers import set_seed

import fastweights as fw
from fastweights.evals._demo import GAP, SIZES
from fastweights.evals._recall import recall_by_length
from fastweights.evals._recall_report import recall_table
from fastweights.training._recall_task import RecallTask, filler_text
from fastweights.training._recall_training import train_recall

LENGTHS, STEPS, SAMPLES = (128, 512, 8192), 1000, 20
# A level whose period does not end inside a training text never learns how to learn.
PERIODS = [16, 32, 64]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", choices=["validation", "test"], default="test")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    set_seed(arguments.seed)
    sizes = {name: size for name, size in SIZES.items() if name != "window_size"}
    model = fw.HopeForCausalLM(fw.models.preset("tiny", model="hope", continuum_periods=PERIODS, **sizes))
    training = RecallTask(filler_text("train"), GAP, near_misses=True)
    train_recall(model, training, STEPS, arguments.seed, "Training Hope")

    task = RecallTask(filler_text(arguments.text), GAP)
    counts = {"Hope": list(recall_by_length(model, task, LENGTHS, SAMPLES, arguments.seed))}
    with fw.writes_disabled(model):
        counts["Hope, writes off"] = list(recall_by_length(model, task, LENGTHS, SAMPLES, arguments.seed))
    print(recall_table(counts, LENGTHS, SAMPLES))
