"""What each rule of the ranking is worth on every kind of memory, beside plain searches.

    python benchmarks/agent_recall.py DATA --out runs/recall --validation    # the sets for tuning
    python benchmarks/agent_recall.py DATA --out runs/recall                 # the held-out sets

A figure is the share of a question's evidence among the top 10 hits for LoCoMo, the top 5 for other chats,
notes and real files, and the first hit for XQuAD and tables. A chat is stored in three ways: with speakers,
sessions and times as arguments, as "Speaker: text" alone, and as the bare text.

The chats in chats/ are model-written. A line "# TIME" starts a session. A line "? QUESTION" has, after
each |, a quotation from a message that answers it. Vectors are kept in --out.
"""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cache, cached_property, partial
from itertools import cycle
from pathlib import Path

import numpy as np
from ablations import RULES, without
from agent_notes import NoteSet
from document_search import SETS, CachedEmbedder, letters, prepared, synced
from experiments import parser, print_table

import fastweights as fw
from fastweights.lab.evals.locomo import read_conversations
from fastweights.store import USUAL_THRESHOLD, Tenant
from fastweights.store.texts.passages import message_entries
from fastweights.store.texts.periods import mentions
from fastweights.store.texts.terms import COMMON, terms

# By whether they are for tuning.
LOCOMO = {True: ["conv-26", "conv-30"], False: ["conv-41", "conv-42", "conv-43"]}
NOTES = {True: ["assistant", "office"], False: ["coding"]}
CHATS = {
    True: {"helpdesk": "Assistant", "planner": "Assistant", "flatmates": "Friends"},
    False: {"workshop": "Assistant", "cousins": "Friends"},
}
RERANKER, RERANKED = "cross-encoder/ms-marco-MiniLM-L6-v2", 20
# It uses only what every release has. The first one embeds each item and question as it is, and one probe.
AS_RELEASED = """
import json, sys, tempfile, numpy as np, fastweights as fw
vectors = dict(zip(json.loads(input()), np.load(sys.argv[1])))
for items, questions, top in map(json.loads, sys.stdin):
    embed, now, ids = lambda texts: np.array([vectors.get(text, np.ones(384)) for text in texts]), 0, {}
    with tempfile.TemporaryDirectory() as folder:
        memory = fw.AgentMemory(folder + "/db", embedder=embed, clock=lambda: now).tenant("user")
        for id, now, *arguments in items:
            ids.setdefault(memory.remember(*arguments).id, id)
        found = {q: [ids[hit.id] for hit in memory.recall(q, top, strengthen=False)] for q in questions}
        print(json.dumps(found))
"""


@dataclass(frozen=True)
class Question:
    """Each part of the `evidence` is the ids of the items that hold it. `sources` limits the search."""

    text: str
    evidence: list[set[str]]
    sources: list[str] | None = None


@dataclass
class Case:
    """One tenant, and the questions on it. Cases of one `name` share a column."""

    name: str
    memory: Tenant
    questions: list[Question]
    top: int
    embed: CachedEmbedder

    def recall(self, question: Question, k: int | None = None) -> list[fw.store.Hit]:
        return self.memory.recall(question.text, k or self.top, source=question.sources, strengthen=False)

    def ranked(self, question: Question) -> list[str]:
        return [hit.id for hit in self.recall(question)]

    @cached_property
    def unanswerable(self) -> list[Question]:
        return [each for each in self.questions if not each.evidence]

    @cached_property
    def timed(self) -> list[Question]:
        """The questions that have an answer and name a time."""
        return [each for each in self.questions if each.evidence and mentions(each.text, date(2026, 1, 1))]

    def dated(self, unanswerable: list[Question]) -> list[Question]:
        """Each of these with a day on which something else was written. A passage has no such day."""
        days = sorted({item.created.date() for item in self.memory.items(tier="episodic")})
        return [
            Question(f"{each.text.rstrip('?')} on {day:%d %B %Y}?", [])
            for each, day in zip(unanswerable, cycle(days))
        ]

    @cached_property
    def plain(self) -> "Plain":
        return Plain(self.memory.items(), self.embed)


def spoken(item: fw.store.Item) -> str:
    """For other searches, a speaker who was given as an argument is put in the text."""
    return f"{item.source}: {item.text}" if item.session else item.text


class Plain:
    """Searches of the same items, on the same stems."""

    def __init__(self, items: list[fw.store.Item], embed: CachedEmbedder) -> None:
        texts = list(map(spoken, items))
        self._ids, self._embed, self._vectors = np.array([each.id for each in items]), embed, embed(texts)
        self._counts = [Counter(term for term in terms(text) if term not in COMMON) for text in texts]
        self._having = Counter(term for counts in self._counts for term in counts)
        lengths = np.array([counts.total() for counts in self._counts])
        self._damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())
        self._norms = [
            math.hypot(1e-9, *(math.log(math.e * n) * self._idf(term) for term, n in counts.items()))
            for counts in self._counts
        ]

    def best(self, way: Callable[["Plain", str], np.ndarray], question: str) -> list[str]:
        return self._ids[np.argsort(-way(self, question), kind="stable")].tolist()

    def bm25(self, question: str) -> np.ndarray:
        return sum(self._idf(term) * n / (n + self._damping) for term, n in self._found(question))

    def tf_idf(self, question: str) -> np.ndarray:
        parts = (
            self._idf(term) ** 2 * np.log(np.maximum(math.e * n, 1)) for term, n in self._found(question)
        )
        return sum(parts) / self._norms

    def hybrid(self, question: str) -> np.ndarray:
        words = self.bm25(question)
        return self._vectors @ self._embed([question])[0] + 0.5 * words / (words.max() or 1)

    def _idf(self, term: str) -> float:
        return math.log(1 + (len(self._counts) - self._having[term] + 0.5) / (self._having[term] + 0.5))

    def _found(self, question: str) -> Iterator[tuple[str, np.ndarray]]:
        return ((term, np.array([each[term] for each in self._counts])) for term in set(terms(question)))


def filled(entries: list[dict], embed: CachedEmbedder, now: datetime) -> tuple[Tenant, list[str]]:
    memory = fw.AgentMemory(":memory:", embedder=embed, clock=lambda: now).tenant("user", zone=now.tzinfo)
    return memory, [result.id for result in memory.remember_many(entries)]


def chat_cases(
    name: str, turns: list[dict], questions: list[tuple[str, list[int]]], top: int, embed: CachedEmbedder
) -> Iterator[Case]:
    ways = {
        "": turns,
        ", named": [dict(text=f"{turn['source']}: {turn['text']}") for turn in turns],
        ", bare": [dict(text=turn["text"]) for turn in turns],
    }
    for way, entries in ways.items():
        memory, ids = filled(entries, embed, turns[-1]["time"])
        asked = [Question(text, [{ids[i]} for i in evidence]) for text, evidence in questions]
        yield Case(name + way, memory, asked, top, embed)


def read_chat(name: str) -> tuple[list[dict], list[tuple[str, list[int]]]]:
    turns, questions = [], []
    for line in Path(__file__).with_name("chats").joinpath(f"{name}.txt").read_text("utf-8").splitlines():
        if line.startswith("# "):
            session, time = line[2:], datetime.fromisoformat(line[2:]).replace(tzinfo=UTC)
        elif line.startswith("? "):
            text, *quotations = line[2:].split(" | ")
            found = [[i for i, turn in enumerate(turns) if each in turn["text"]] for each in quotations]
            questions.append((text, [only for (only,) in found]))
        else:
            speaker, text = line.replace("\\n", "\n").split(": ", 1)
            message = dict(
                role="user", name=speaker, content=text, time=(time := time + timedelta(seconds=30))
            )
            turns += [entry | dict(session=session) for entry in message_entries(message, keep_secrets=True)]
    return turns, questions


def cases(data: Path, out: Path, tuning: bool, documents: bool = True) -> Iterator[Case]:
    out.mkdir(parents=True, exist_ok=True)
    embed = CachedEmbedder(out / "vectors.db")
    for talk in read_conversations(data / "locomo", LOCOMO[tuning]):
        turns = [
            dict(text=t.text.split(": ", 1)[1], source=t.speaker, time=t.time, session=f"{t.time:%F}")
            for t in talk.turns
        ]
        yield from chat_cases("LoCoMo", turns, [(q.text, [*q.evidence]) for q in talk.questions], 10, embed)
    for file, name in CHATS[tuning].items():
        yield from chat_cases(name, *read_chat(file), 5, embed)
    for notes in map(NoteSet.read, NOTES[tuning]):
        for name, keys in {"Notes": ("text", "time"), "Notes, bare": ("text",)}.items():
            memory, ids = filled([{key: n[key] for key in keys} for n in notes.notes], embed, notes.now)
            own = {note["id"]: id for note, id in zip(notes.notes, ids, strict=True)}
            asked = [
                Question(q["question"], [{own[id]} for id in q["answers"]])
                for q in notes.questions
                if q["kind"] != "time" or "time" in keys
            ]
            yield Case(name, memory, asked, 5, embed)
    for name in SETS if documents else ():
        folder, questions = prepared(name, data, out, tuning)
        memory, asked = synced(folder, embed), []
        items = [(item, letters(item.text)) for item in memory.items()]
        for question in questions:
            own = [(item.id, text) for item, text in items if item.source == question.file]
            evidence = [{id for id, text in own if letters(each) in text} for each in question.quotations]
            # Without its file, the question has no answer.
            others = sorted({item.source for item, _ in items} - {question.file})
            asked += [Question(question.text, evidence), Question(question.text, [], others)]
        yield Case(name, memory, asked, 5 if name == "real-files" else 1, embed)


def row(label: str, every: list[Case], search: Callable[[Case, Question], list[str]]) -> list[str]:
    shares: dict[str, list[float]] = {}
    for case in every:
        for question in filter(lambda question: question.evidence, case.questions):
            found = set(search(case, question)[: case.top])
            shares.setdefault(case.name, []).append(np.mean([bool(ids & found) for ids in question.evidence]))
    return [label, *(f"{np.mean(each):.3f}" for each in shares.values())]


def print_declining(every: list[Case]) -> None:
    """By the best relevance among a question's hits, as an assistant would decline."""
    outcomes: dict[str, tuple[list[float], list[float]]] = {}
    for case in (case for case in every if "," not in case.name):
        dated = case.dated(case.unanswerable)
        with_a_time = dated + case.timed if dated else []
        for name, questions in ((case.name, case.questions), ("With a time", with_a_time)):
            silent, answered = outcomes.setdefault(name, ([], []))
            for question in questions:
                hits = case.recall(question, 5)
                if not question.evidence or any(hit.id in ids for hit in hits for ids in question.evidence):
                    (answered if question.evidence else silent).append(max(hit.relevance for hit in hits))
    rows = [
        [name, *(f"{np.less(x, limit).sum()}/{len(x)}" for limit in (0.3, USUAL_THRESHOLD) for x in both)]
        for name, both in outcomes.items()
        if any(both)
    ]
    header = (f"{what} at {limit}" for limit in (0.3, USUAL_THRESHOLD) for what in ("Silent", "Answers lost"))
    print_table(["Set", *header], rows)


def reranker() -> Callable[[Case, Question], list[str]]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    tokenize = partial(AutoTokenizer.from_pretrained(RERANKER), return_tensors="pt")

    @cache
    @torch.inference_mode()
    def logit(question: str, text: str) -> float:
        return model(**tokenize(question, text)).logits.item()

    def search(case: Case, question: Question) -> list[str]:
        """The two orders are fused by their reciprocal ranks, as the model sees no neighbour or date."""
        hits = case.recall(question, RERANKED)
        ranks = np.argsort([-logit(question.text, spoken(hit)) for hit in hits]).argsort()
        return [hits[i].id for i in np.argsort(-1 / (5 + ranks) - 1 / (5 + np.arange(len(hits))))]

    return search


def released(source: Path, every: list[Case], out: Path) -> Callable[[Case, Question], list[str]]:
    """The search of the package in the folder `source`, in a process of its own."""
    jobs = [
        (
            [(x.id, x.created.timestamp(), spoken(x), x.tier, x.source) for x in case.memory.items()],
            [question.text for question in case.questions if question.evidence],
            case.top,
        )
        for case in every
    ]
    texts = list({text for items, questions, _ in jobs for text in (*(x[2] for x in items), *questions)})
    np.save(file := out / "released.npy", every[0].embed(texts))
    lines = subprocess.check_output(
        [sys.executable, "-c", AS_RELEASED, file],
        input="\n".join(map(json.dumps, [texts, *jobs])),
        env=os.environ | {"PYTHONPATH": str(source)},
        text=True,
    ).splitlines()
    found = dict(zip(map(id, every), map(json.loads, lines), strict=True))
    return lambda case, question: found[id(case)][question.text]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--no-documents", action="store_true")
    options.add_argument("--no-ablations", action="store_true")
    options.add_argument("--rerank", action="store_true", help=f"also try {RERANKER}, which takes minutes")
    options.add_argument("--release", type=Path, metavar="SRC", help="also score this earlier src/ folder")
    given = options.parse_args()
    every = list(cases(given.data, given.out, given.validation, not given.no_documents))
    rows = [row("**`recall`**", every, Case.ranked)]
    rows += [row(f"With its best {RERANKED} reranked", every, reranker())] if given.rerank else []
    rows += [row("That release", every, released(given.release, every, given.out))] if given.release else []
    for label, way in {"Plain hybrid": Plain.hybrid, "BM25": Plain.bm25, "TF-IDF": Plain.tf_idf}.items():
        rows.append(row(label, every, lambda case, asked, way=way: case.plain.best(way, asked.text)))
    for rule in () if given.no_ablations else RULES:
        with without(rule):
            rows.append(row(f"Without {rule}", every, Case.ranked))
    print_table(["Search", *dict.fromkeys(case.name for case in every)], rows)
    print_declining(every)


if __name__ == "__main__":
    main()
