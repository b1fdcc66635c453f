"""The demo's recall task under each rule, on the validation text.

python benchmarks/rules.py
"""

from transformers import set_seed

import fastweights as fw
from fastweights.evals._demo import GAP, SIZES
from fastweights.evals._recall import recall_by_length
from fastweights.evals._recall_report import recall_table
from fastweights.training._recall_task import RecallTask, filler_text
from fastweights.training._recall_training import train_recall

LENGTHS, STEPS, SAMPLES, SEED = (128, 1024, 8192, 65_536), 1000, 20, 0

if __name__ == "__main__":
    training = RecallTask(filler_text("train"), GAP, near_misses=True)
    validation = RecallTask(filler_text("validation"), GAP)
    for rule in ("minibatch", "delta"):
        set_seed(SEED)
        model = fw.TitansForCausalLM(fw.models.preset("tiny", variant="mag", memory_rule=rule, **SIZES))
        train_recall(model, training, STEPS, SEED, f"Training {rule}")
        counts = list(recall_by_length(model, validation, LENGTHS, SAMPLES, SEED))
        print(recall_table({rule: counts}, LENGTHS, SAMPLES), flush=True)
