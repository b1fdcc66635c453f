"""Scores mem0 on the note sets and on LoCoMo, with our embedder and without a language model.

It has an environment of its own, which borrows torch from ours. DATA is LoCoMo's file or its folder.

    .venv/bin/python -m venv /tmp/peer && SITE=$(echo /tmp/peer/lib/*/site-packages)
    printf '%s\\n' "$PWD"/.venv/lib/*/site-packages "$PWD/src" > $SITE/fastweights.pth
    /tmp/peer/bin/pip install mem0ai==2.2.1 sentence-transformers==6.3.0 spacy==3.8.21 fastembed==0.10.1
    micromamba create -y -p /tmp/peer-spacy -c conda-forge --no-deps spacy-model-en_core_web_sm
    cp -r /tmp/peer-spacy/en_core_web_sm* $SITE
    OMP_NUM_THREADS=1 /tmp/peer/bin/python benchmarks/agent_peer.py DATA

mem0 searches a local Qdrant by embeddings and by BM25 over lemmas. Each task tries every `Setup` on its
tuning data, and scores the best without the reranker and the best with it on the held-out data. That takes
about an hour of one core, so no `top_k` above 60 is tried, though LoCoMo might gain from one.

What could not be turned on: the extraction of facts (`infer=True`), which is how mem0 is meant to be used and
needs a language model; `timestamp` and `reference_date`, which only its hosted service has; and the stop
words of Qdrant/bm25, which could not be downloaded, so that spaCy's stand in.
"""

import argparse
import os
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple
from unittest.mock import patch

os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=str(Path(gettempdir(), "mem0")))

import numpy as np
from agent_notes import HARD_KINDS, HEADER, TOP, NoteSet, Search, row
from experiments import print_table
from fastembed import SparseTextEmbedding
from mem0 import Memory
from mem0.utils.factory import LlmFactory, RerankerFactory
from spacy.lang.en import STOP_WORDS

from fastweights.lab.evals.locomo import CATEGORIES, Conversation, read_conversations

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
USER, TOP_TURNS = {"user_id": "user"}, 10


class Setup(NamedTuple):
    rerank: bool
    dates: bool  # a stored text starts with its date
    entities: bool  # mem0 links entities when it extracts facts, and not with `infer=False`, so we ask it to
    depth: int  # mem0's `top_k`, 20 by default: its reranker sees only that many

    def __str__(self) -> str:
        parts = [name for name in ("dates", "entities", "rerank") if getattr(self, name)]
        return ", ".join(["mem0", *parts, f"top_k {self.depth}"])


SETUPS = [Setup(*each) for each in product((False, True), (False, True), (False, True), (20, 60))]


@cache
def reranker():
    """mem0's reranker, made to remember its scores, as the set-ups ask for mostly the same pairs."""
    made = RerankerFactory.create("sentence_transformer", {"model": RERANKER})
    predict, known = made.model.predict, {}

    def remembering(pairs: list[list[str]], **options) -> list[float]:
        if new := [tuple(pair) for pair in pairs if tuple(pair) not in known]:
            known.update(zip(new, predict(new, **options), strict=True))
        return [known[tuple(pair)] for pair in pairs]

    made.model.predict = remembering
    return made


@lru_cache(maxsize=8)
def filled(texts: tuple[tuple[str | int, str], ...], entities: bool) -> Memory:
    """A store of its own for these ids and texts, as BM25 counts words over all of a store's users."""
    embedder = dict(provider="huggingface", config=dict(model=EMBEDDER, embedding_dims=384))
    store = dict(provider="qdrant", config=dict(path=":memory:", embedding_model_dims=384))
    with patch.object(LlmFactory, "create", return_value=None):  # It would make a client for OpenAI.
        memory = Memory.from_config(dict(embedder=embedder, vector_store=store, history_db_path=":memory:"))
    memory.reranker = reranker()
    # Qdrant/bm25 has only stop words. Given those and any folder, fastembed downloads nothing.
    bm25 = SparseTextEmbedding("Qdrant/bm25", specific_model_path=gettempdir(), stopwords=STOP_WORDS)
    memory.vector_store._bm25_encoder = memory.entity_store._bm25_encoder = bm25
    for id, text in texts:
        (added,) = memory.add(text, metadata={"key": id}, infer=False, **USER)["results"]
        if entities:
            memory._link_entities_for_memory(added["id"], text, USER)
    return memory


def ask(setup: Setup, items: list[tuple], questions: list[str]) -> dict[str, list[dict]]:
    """Each question's hits, as a `key` and scores. An item is a key, a time and a text."""
    texts = tuple((key, f"{time:%A %-d %B %Y}: " * setup.dates + text) for key, time, text in items)
    memory = filled(texts, setup.entities)
    options = dict(filters=USER, top_k=setup.depth, threshold=0, rerank=setup.rerank, explain=True)
    found = {question: memory.search(question, **options)["results"] for question in questions}
    return {q: [hit | hit["metadata"] | hit["score_details"] for hit in hits] for q, hits in found.items()}


@cache
def asked(setup: Setup, name: str) -> tuple[NoteSet, dict[str, list[dict]]]:
    notes = NoteSet.read(name)
    items = [(note["id"], note["time"], note["text"]) for note in notes.notes]
    return notes, ask(setup, items, [question["question"] for question in notes.questions])


def searches(setup: Setup, names: list[str], score: str) -> list[tuple[NoteSet, Search]]:
    return [
        (notes, lambda question, hits=hits: [(hit["key"], hit[score]) for hit in hits[question]])
        for notes, hits in (asked(setup, name) for name in names)
    ]


def tuned(setup: Setup, names: list[str], score: str) -> tuple[int, int, str, float]:
    """Right answers to hard questions, silences, and the highest threshold on `score` that loses 10%."""
    hard, weakest, unanswerable = 0, [], []
    for notes, search in searches(setup, names, score):
        for question in notes.questions:
            hits = dict(search(question["question"])[:TOP])
            if not question["answers"]:
                unanswerable.append(max(hits.values(), default=-np.inf))
            elif set(question["answers"]) <= set(hits):
                hard += question["kind"] in HARD_KINDS
                weakest.append(min(hits[id] for id in question["answers"]))
    threshold = sorted(weakest)[len(weakest) // 10]
    return hard, sum(best < threshold for best in unanswerable), score, threshold


def best(merits: dict[Setup, object]) -> list[Setup]:
    return [max((s for s in SETUPS if s.rerank == rerank), key=merits.get) for rerank in (False, True)]


def print_notes(tuning: list[str], held_out: list[str]) -> None:
    # The threshold tests whichever of mem0's scores is silent most often. Its own tests `semantic_score`.
    scores = ("score", "semantic_score", "rerank_score")
    chosen = {s: max(tuned(s, tuning, score) for score in scores[: 2 + s.rerank]) for s in SETUPS}
    for names, setups in (tuning, SETUPS), (held_out, best({s: chosen[s][:2] for s in SETUPS})):
        rows = []
        for setup in setups:
            *_, score, threshold = chosen[setup]
            rows.append(row(f"{setup}, {score} ≥ {threshold:.3f}", searches(setup, names, score), threshold))
        print_table([f"{HEADER[0]} ({', '.join(names)})", *HEADER[1:]], rows)


def print_locomo(talks: list[Conversation], setups: list[Setup]) -> dict[Setup, float]:
    """Prints each set-up's recall, also by category, and returns it."""
    categories, rows, means = np.array([q.category for talk in talks for q in talk.questions]), [], {}
    for setup in setups:
        recalls = []
        for talk in talks:
            items = [(index, turn.time, turn.text) for index, turn in enumerate(talk.turns)]
            hits = ask(setup, items, [question.text for question in talk.questions])
            for question in talk.questions:
                found = {hit["key"] for hit in hits[question.text][:TOP_TURNS]}
                recalls.append(len(found & question.evidence) / len(question.evidence))
        means[setup] = np.mean(recalls)
        by_category = (np.mean(recalls, where=categories == each) for each in CATEGORIES)
        rows.append([setup, len(recalls), *(f"{mean:.3f}" for mean in (means[setup], *by_category))])
    title = f"Memory ({', '.join(talk.name for talk in talks)})"
    print_table([title, "Questions", "Recall", *(f"Category {each}" for each in CATEGORIES)], rows)
    return means


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path, metavar="DATA")
    data = options.parse_args().data
    tuning = read_conversations(data, ["conv-26", "conv-30"])
    held_out = read_conversations(data, ["conv-41", "conv-42", "conv-43"])
    print_notes(["assistant", "office"], ["coding"])
    print_locomo(held_out, best(print_locomo(tuning, SETUPS)))


if __name__ == "__main__":
    main()
