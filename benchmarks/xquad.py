"""`Reader.ask` on XQuAD, after reading all 32 articles: its answers, its sources, and when it declines.

    python benchmarks/xquad.py DATA --out runs/xquad

The questions are those of the last 20 articles. With --validation they are those of the first 12, which are
for tuning. An answer is right if it contains the reference, as whole words and but for case, punctuation and
articles. That favours long answers, so they are cut at 40 tokens, and SQuAD's F1 is given too.
"""

import json
import math
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np
from experiments import needed, parser, print_table

import fastweights as fw
from fastweights.common.passages import Passage
from fastweights.reader import Answer
from fastweights.reader.answering.evidence import Candidate, Evidence, judge
from fastweights.reader.answering.replies import Options, Reply
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder

TUNING_ARTICLES, WINDOW, ANSWER_TOKENS, BATCH = 12, 512, 40, 32
OPTIONS, ANY_SCORE = Options(max_new_tokens=ANSWER_TOKENS), Options(min_score=0)


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answer: str
    title: str
    paragraph: str


def questions_of(article: dict) -> list[Question]:
    return [
        Question(qa["id"], qa["question"], qa["answers"][0]["text"], article["title"], paragraph["context"])
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the")]


def is_right(text: str, reference: str) -> bool:
    return f" {' '.join(words(reference))} " in f" {' '.join(words(text))} "


def f1(text: str, reference: str) -> float:
    given, wanted = Counter(words(text)), Counter(words(reference))
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


class Results:
    """Each piece of work by its name, in a file that grows, so that a stopped run goes on."""

    def __init__(self, file: Path) -> None:
        self._file = file
        whole = file.read_bytes().rpartition(b"\n")[0].splitlines() if file.exists() else []
        file.write_bytes(b"".join(line + b"\n" for line in whole))
        self._done = dict(map(json.loads, whole))

    def __contains__(self, name: str) -> bool:
        return name in self._done

    def __getitem__(self, name: str):
        return self._done[name]

    def get(self, name: str, work: Callable, *arguments: object):
        if name not in self._done:
            self._done[name] = work(*arguments)
            with self._file.open("a") as file:
                print(json.dumps([name, self._done[name]]), file=file)
        return self._done[name]


class RememberingEmbedder:
    """The default embedder, run once for each text, as the same texts are searched in many folders."""

    def __init__(self) -> None:
        self._embedder, self._vectors = Embedder.of(DEFAULT_EMBEDDER), {}

    def __call__(self, texts: list[str]) -> np.ndarray:
        if new := [text for text in texts if text not in self._vectors]:
            self._vectors |= zip(new, self._embedder(new), strict=True)
        return np.stack([self._vectors[text] for text in texts])


class Benchmark:
    def __init__(self, reader: fw.Reader, embedder: Embedder, out: Path) -> None:
        self.reader, self._embedder, self._scratch = reader, embedder, out / "scratch"
        self._answerer, self._results = reader._answerer, Results(out / "results.jsonl")
        self._slots = reader._model.end_document(reader._state()).learned

    def answers(self, way: Callable[[Question], Answer], questions: list[Question]) -> list[dict]:
        """One at a time, as a user gets them."""

        def work(question: Question) -> dict:
            return {"text": way(question).text}

        return [self._results.get(f"{way.__name__} {each.id}", work, each) for each in questions]

    def batched(self, way: Callable[[Question], Answer], questions: list[Question]) -> list[dict]:
        """Much quicker: `way` only makes the prompts, and each distinct one is continued once."""

        def echo(model: object, learned: object, prompt: list[int], *rest: object, capital: bool) -> Reply:
            return Reply(json.dumps(prompt))

        with patch("fastweights.reader.answering.answerer.reply", echo):
            answers = list(map(way, questions))
        prompts = [answer.text for answer in answers if answer.prompt_tokens]
        waiting = sorted(
            {prompt for prompt in prompts if prompt not in self._results}, key=lambda x: (len(x), x)
        )
        for start in range(0, len(waiting), BATCH):
            batch = waiting[start : start + BATCH]
            for prompt, text in zip(batch, self._continued(list(map(json.loads, batch))), strict=True):
                self._results.get(prompt, str, text)
        return [
            {"text": self._results[each.text] if each.prompt_tokens else each.text, "sources": each.sources}
            for each in answers
        ]

    def _continued(self, prompts: list[list[int]]) -> list[str]:
        base = self.reader._model.base
        inputs = base.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        ids = base.model.generate(
            **inputs.to(base.model.device), max_new_tokens=ANSWER_TOKENS, do_sample=False
        )
        return base.tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    # The ways to answer.

    def asked(self, question: Question) -> Answer:
        return self.reader.ask(question.text, max_new_tokens=ANSWER_TOKENS)

    def handed(self, question: Question) -> Answer:
        """The right paragraph takes the place of the search. The prompt is made from it in the same way."""
        return self._generated(
            question, judge(question.text, [Candidate(Passage(question.paragraph))], self._embedder)
        )

    def handed_whole(self, question: Question) -> Answer:
        whole = Evidence(Candidate(Passage(question.paragraph)), 1, {question.paragraph: 1})
        return self._generated(question, [whole])

    def asked_with_slots(self, question: Question) -> Answer:
        return self._answerer.ask(question.text, self._slots, OPTIONS)

    def slots_alone(self, question: Question) -> Answer:
        return self._answerer.generated([], question.text, [], self._slots, OPTIONS)

    def no_memory(self, question: Question) -> Answer:
        return self._generated(question, [])

    def _generated(self, question: Question, evidence: list[Evidence]) -> Answer:
        return self._answerer.generated([], question.text, evidence, {}, OPTIONS)

    # The best score for each question, in several folders. `ask` declines below its `min_score`.

    def with_article(self, article: dict) -> list[float]:
        return self._results.get(
            f"with {article['title']}", list, best_scores(self.reader, questions_of(article))
        )

    def without_article(self, article: dict) -> list[float]:
        def work() -> list[float]:
            with self._fork(None) as fork:
                fork.forget(article["title"])
                return list(best_scores(fork, questions_of(article)))

        return self._results.get(f"without {article['title']}", work)

    def in_small_folder(self, article: dict, other: dict) -> list[list[float]]:
        """With only the first paragraph of `article`: for its own questions, and for those of `other`."""

        def work() -> list[list[float]]:
            paragraph = article["paragraphs"][0]["context"]
            own = [each for each in questions_of(article) if each.paragraph == paragraph]
            with self._fork(0) as fork:
                fork.read(paragraph)
                return [list(best_scores(fork, asked)) for asked in (own, questions_of(other))]

        return self._results.get(f"small {article['title']}", work)

    def _fork(self, revision: int | None) -> fw.Reader:
        shutil.rmtree(self._scratch, ignore_errors=True)
        return self.reader.fork(self._scratch, revision)


def best_scores(reader: fw.Reader, questions: list[Question]) -> Iterator[float]:
    return (reader._answerer.evidence(each.text, ANY_SCORE)[0].relevance for each in questions)


def share(flags: list[bool]) -> str:
    return f"{sum(flags)}/{len(flags)} ({mean(flags):.1%})"


def report_answers(questions: list[Question], answers_by_name: dict[str, list[dict]]) -> None:
    rows = []
    for name, answers in answers_by_name.items():
        pairs = [(answer["text"], each.answer) for answer, each in zip(answers, questions, strict=True)]
        right = share([is_right(*pair) for pair in pairs])
        length = mean(len(text.split()) for text, _ in pairs)
        rows.append([name, right, f"{mean(f1(*pair) for pair in pairs):.1%}", f"{length:.0f}"])
    print_table(["", "Right", "F1", "Words"], rows)


def report_sources(questions: list[Question], answers: list[dict]) -> None:
    article, passage = [], []
    for question, answer in zip(questions, answers, strict=True):
        first = [source for source in answer["sources"][:1] if source.source == question.title]
        article.append(bool(first))
        passage.append(any(question.answer in source.text for source in first))
    print_table(
        ["The right article first", "A passage of it with the answer"], [[share(article), share(passage)]]
    )


def report_declining(benchmark: Benchmark, articles: list[dict], floors: list[float]) -> None:
    read = [score for article in articles for score in benchmark.with_article(article)]
    unread = [score for article in articles for score in benchmark.without_article(article)]
    small = list(map(benchmark.in_small_folder, articles, articles[1:] + articles[:1]))
    own, other = ([score for scores in part for score in scores] for part in zip(*small, strict=True))
    rows = [
        [folder, floor, share([score < floor for score in yes]), share([score >= floor for score in no])]
        for folder, yes, no in (("All articles", read, unread), ("One paragraph", own, other))
        for floor in floors
    ]
    print_table(["Folder", "`min_score`", "Read, and declined", "Not read, and answered"], rows)


def all_and_sample(articles: list[dict], size: int) -> tuple[list[Question], list[Question]]:
    questions = [question for article in articles for question in questions_of(article)]
    return questions, random.Random(0).sample(questions, min(size, len(questions)))


def validate(benchmark: Benchmark, articles: list[dict], size: int) -> None:
    _, sample = all_and_sample(articles, size)
    answers = {
        "`ask`": benchmark.answers(benchmark.asked, sample),
        "`ask`, in batches": benchmark.batched(benchmark.asked, sample),
        "`ask`, with the slots on": benchmark.answers(benchmark.asked_with_slots, sample),
    }
    report_answers(sample, answers)
    report_declining(benchmark, articles, [0.35, 0.4, OPTIONS.min_score, 0.46, 0.5])


def test(benchmark: Benchmark, articles: list[dict], size: int) -> None:
    questions, sample = all_and_sample(articles, size)
    ways = {"`ask`": benchmark.asked, "Handed the right paragraph": benchmark.handed}
    report_answers(
        questions, answers := {name: benchmark.batched(way, questions) for name, way in ways.items()}
    )
    report_sources(questions, answers["`ask`"])
    report_declining(benchmark, articles, [OPTIONS.min_score])
    ways |= {
        "Handed it, and shown all its sentences": benchmark.handed_whole,
        "No memory": benchmark.no_memory,
    }
    answers = {name: benchmark.batched(way, sample) for name, way in ways.items()}
    report_answers(sample, answers | {"Slots alone": benchmark.answers(benchmark.slots_alone, sample)})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--dtype", default="float32")
    options.add_argument("--sample", type=int, default=50, help="how many questions the controls get")
    arguments = options.parse_args()
    source = "https://github.com/google-deepmind/xquad (the first 32 articles of xquad.en.json)"
    articles = json.loads(needed(arguments.data / "xquad" / "xquad_en_first32.json", source).read_bytes())[
        "data"
    ]
    scored = articles[:TUNING_ARTICLES] if arguments.validation else articles[TUNING_ARTICLES:]

    embedder = Embedder.of(RememberingEmbedder())
    settings = dict(dtype=arguments.dtype, window=WINDOW, embedder=embedder, keep=1, probe_margin=math.inf)
    with fw.Reader.open(arguments.out / "memory", arguments.model, **settings) as reader:
        for article in articles[reader.revision :]:
            reader.read(
                "\n\n".join(each["context"] for each in article["paragraphs"]), source=article["title"]
            )
        (validate if arguments.validation else test)(
            Benchmark(reader, embedder, arguments.out), scored, arguments.sample
        )


if __name__ == "__main__":
    main()
