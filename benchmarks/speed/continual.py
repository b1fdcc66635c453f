"""A least-squares memory that learns and answers one example at a time, beside the encoder of its keys."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import fastweights as fw
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder
from speed.cases import Bench, Case, Rivals, Timing

CLASSES, WORDS, EMBEDDED = 150, 12, 64
MPNET = "sentence-transformers/all-mpnet-base-v2"


def one_at_a_time(bench: Bench, encoder: str, examples: int, features: int) -> Rivals:
    """Ours is the mean over enough examples to include the memory's fresh solves."""
    embed, words = Embedder.of(encoder), bench.text.split()
    texts = [" ".join(words[i * WORDS : (i + 1) * WORDS]) for i in range(EMBEDDED)]
    keys = F.normalize(torch.randn(examples, embed(texts[:1]).shape[1]))
    memory = fw.layers.LeastSquaresMemory(keys.shape[1], CLASSES, features=features)
    first = memory.write(keys, torch.arange(examples) % CLASSES)
    memory.read(keys[0], first)

    def learn() -> Timing:
        state, start = first, bench.clock()
        for number, key in enumerate(keys):
            memory.read(key, state := memory.write(key, number % CLASSES, state))
        return Timing((bench.clock() - start) / examples)

    def embed_each() -> Timing:
        start = bench.clock()
        for text in texts:
            embed([text])
        return Timing((bench.clock() - start) / len(texts))

    return Rivals(learn, embed_each)


def cases(bench: Bench) -> Iterator[Case]:
    name, examples = "least squares, learn one and answer", 513  # The last one makes it solve afresh.
    for encoder, features in [(MPNET, 4096), (DEFAULT_EMBEDDER, 4096), (DEFAULT_EMBEDDER, 2048)]:
        text = f"{encoder.partition('/')[2]}, {features} features"
        prepare = partial(one_at_a_time, bench, encoder, examples, features)
        yield Case(name, text, "embedding its text", prepare, 2, repeats=3, warm_up=False)
