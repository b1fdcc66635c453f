"""lm-evaluation-harness loads a checkpoint in its own process, and scores it as we do."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import FORMATS, ROOT, read_json
from transformers import AutoModelForCausalLM

import fastweights.models  # noqa: F401

SCRIPT = ROOT / "benchmarks/harness.py"
RUN = FORMATS / "v1/finished"
PASSAGES = ["The whale swam home and saw the whale", "Zoë saw the café"]


def harness(data):
    environment = {**os.environ, "HF_HOME": str(data / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, SCRIPT, data, RUN, "--out", data / "out", "--device", "cpu"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_its_command_line_gives_our_likelihoods(tmp_path):
    files = {
        "lambada/lambada_test.jsonl": [{"text": text} for text in PASSAGES],
        "piqa/valid.jsonl": [{"goal": "Who?", "sol1": "the whale", "sol2": "xqz#xqz#x"}] * 3,
        "piqa/valid-labels.lst": [0, 0, 1],
    }
    for name, records in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    finished = harness(tmp_path)
    assert finished.returncode == 0, finished.stderr
    results = read_json(next(tmp_path.glob("out/*/results_*.json")))["results"]

    model, nats = AutoModelForCausalLM.from_pretrained(RUN), 0
    for text in PASSAGES:
        ids, size = torch.tensor(list(text.encode())), 1 + len(text.split()[-1].encode())
        nats += F.cross_entropy(model(ids[None, :-1]).logits[0, -size:], ids[-size:], reduction="sum").item()
    assert results["local_lambada"]["perplexity,none"] == pytest.approx(math.exp(nats / 2), rel=1e-3)
    assert results["local_piqa"]["acc,none"] == pytest.approx(2 / 3)


def test_a_missing_file_is_named_with_its_public_copy(tmp_path):
    assert "lambada_test.jsonl is missing; a public copy is at https://" in harness(tmp_path).stderr
