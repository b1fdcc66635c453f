"""A quick embedder and a clock, for tests of `AgentMemory`."""

import json
import re
import shutil
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import fastweights as fw
from fastweights.store.embedding import Embedder
from fastweights.store.embedding.files import NotDownloaded
from fastweights.store.sqlite import tables

HOUR, DAY = 3600, 86400
START = 1_750_000_000.0


@cache  # Seeding a generator is slow.
def _word_vector(word):
    return np.random.RandomState(zlib.crc32(word.encode())).randn(64)


def bag_of_words(texts):
    vectors = np.zeros((len(texts), 64))
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+", text.lower()):
            vector += _word_vector(word)
    return vectors


class Clock:
    def __init__(self):
        self.now = START

    def __call__(self):
        return self.now


def open_store(path, clock=None, **options):
    return fw.AgentMemory(path, **{"embedder": bag_of_words, "clock": clock or Clock()} | options)


def texts(items):
    return [item.text for item in items]


def write_lines(file, lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def file_bytes(path):
    """Of a store and its journal."""
    return b"".join(file.read_bytes() for file in Path(path).parent.glob(f"{Path(path).name}*"))


def count_reads(monkeypatch):
    """A list that gains an entry for each item that is read from a file."""
    read, real = [], tables._record
    monkeypatch.setattr(tables, "_record", lambda row: read.append(1) or real(row))
    return read


def everything(memory):
    states = ("current", "quarantined", "superseded", "expired", "faded", "evicted", "forgotten", "revoked")
    return [memory.items(state) for state in states], memory.log(), memory.stats()


def save_embedder(folder, seed=0):
    """A tiny random BERT. That of seed 0 comes with its export by `torch.onnx.export`."""
    import torch
    from transformers import BertConfig, BertModel

    from fastweights.lab.samples.tokenizer import byte_tokenizer

    torch.manual_seed(seed)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
    BertModel(BertConfig(vocab_size=257, **sizes)).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    if seed == 0:
        shutil.copytree(Path(__file__).with_name("tiny_bert"), folder, dirs_exist_ok=True)
    return str(folder)


def downloaded(name):
    try:
        return Embedder.of(name)
    except NotDownloaded as error:
        pytest.skip(str(error))


def write_locomo(file):
    """Two sessions in LoCoMo's layout. Three of the questions count."""
    said = ["I adopted a ferret in Oslo.", "Nice!", "My cello broke last week.", "Oh no.", "Bye then."]
    talk = {}
    for number, lines in ((10, said[2:]), (2, said[:2])):
        talk[f"session_{number}_date_time"] = f"1:56 pm on {number} May, 2023"
        talk[f"session_{number}"] = [
            {"speaker": ["Ada", "Bo"][i % 2], "dia_id": f"D{number}:{i + 1}", "text": line}
            for i, line in enumerate(lines)
        ]
    asked = [
        ("What did Ada adopt?", ["D2:1"], 4),
        ("What broke, and what was adopted?", ["D10:1; D2:1", "D7:7"], 1),
        ("Who said nice?", ["D2:2"], 2),
        ("What was never said?", ["D2:1"], 5),
        ("What has no evidence?", [], 3),
    ]
    qa = [dict(question=question, evidence=ids, category=category) for question, ids, category in asked]
    file.write_text(json.dumps([{"sample_id": "talk", "conversation": talk, "qa": qa}]))
    return file
