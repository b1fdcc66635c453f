"""Readers for tests of `ask` and `chat`: a model whose prompts can be seen, and whose answers can be set."""

from functools import cache

import numpy as np
import torch
from stores import bag_of_words
from tiny_models import TOKENIZER, tiny

import fastweights as fw
from fastweights.store.texts.terms import COMMON, term_set

HANDBOOK = "Ysolde signs supplier contracts.\n\n# Vault\n\nThe vault code is kestrel9041."
DIARY = "Marsh founded Kethra.\n\n# Marsh\n\nHe was born in Dundee."
NOTHING = "I have read nothing that answers this."


@cache
def model():
    return tiny(max_position_embeddings=400, num_hidden_layers=1)


class Embedder:
    """The sum of the vectors of a text's topic words. It lists the texts that it is given."""

    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        vectors = bag_of_words([" ".join(term_set(text) - COMMON) for text in texts])
        return np.where(vectors.any(1, keepdims=True), vectors, 1)


def open_reader(folder, **options):
    options = dict(tokenizer=TOKENIZER, embedder=Embedder(), window=400) | options
    return fw.Reader.open(folder, model(), probe_margin=float("inf"), **options)


def reader_of_both(folder, **options):
    reader = open_reader(folder, **options)
    reader.read(DIARY, source="diary")
    reader.read(HANDBOOK, source="handbook")
    return reader


def script(answerer, answer="Yes."):
    """Makes the model say `answer` and then end. Returns a list that gets the ids of each prompt."""
    prompts, tokens = [], [*answer.encode(), 256]

    def predict(inputs, cache):
        if cache is None:
            prompts.append(inputs.tolist())
        place = cache or 0
        return 100 * torch.eye(257)[tokens[min(place, len(tokens) - 1)]], place + 1

    model = answerer._answerer.model if hasattr(answerer, "_answerer") else answerer._model
    model.predict = predict
    return prompts


def text_of(prompt):
    return bytes(token for token in prompt if token < 256).decode()


def sources(answer):
    return [source.source for source in answer.sources]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def all_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
