"""`Assistant` on XQuAD: when it declines, and its answers. document_search.py scores the search itself.

    python benchmarks/xquad.py DATA --out runs/xquad

The memory holds all 32 articles, and the questions are those of the last 20. With --validation both are of
the first 12, which are for tuning. An answer is right if it contains the reference, as whole words and but
for case, punctuation and articles. That favours long answers, so they are cut at 40 tokens.
"""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from experiments import needed, parser, print_table

import fastweights as fw
from fastweights.store import Tenant

TUNING_ARTICLES, ANSWER_TOKENS, FLOORS = 12, 40, (0.15, 0.35, 0.45)


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    file: str


def write_articles(articles: list[dict], folder: Path) -> list[list[Question]]:
    """Makes a file of each, and returns the questions of each."""
    folder.mkdir(parents=True, exist_ok=True)
    questions = []
    for article in articles:
        paragraphs, file = article["paragraphs"], f"{article['title']}.txt"
        (folder / file).write_text("\n\n".join(each["context"] for each in paragraphs), "utf-8")
        asked = (qa for paragraph in paragraphs for qa in paragraph["qas"])
        questions.append([Question(qa["question"], qa["answers"][0]["text"], file) for qa in asked])
    return questions


def is_right(text: str, reference: str) -> bool:
    def words(text: str) -> str:
        return " ".join(word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))

    return f" {words(reference)} " in f" {words(text)} "


def share(flags: list[bool]) -> str:
    return f"{sum(flags)}/{len(flags)} ({mean(flags):.1%})"


def report_declining(memory: Tenant, questions: list[Question]) -> None:
    files, present, absent = {item.source for item in memory.items()}, [], []
    for each in questions:
        hits = memory.recall(each.text, strengthen=False)
        others = memory.recall(each.text, strengthen=False, source=sorted(files - {each.file}))
        present.append(max(hit.relevance for hit in hits))
        absent.append(max(hit.relevance for hit in others))
    rows = [[at, share([x < at for x in present]), share([x >= at for x in absent])] for at in FLOORS]
    print_table(["`min_score`", "Declined", "Answered without the article"], rows)


def report_answers(assistant: fw.Assistant, questions: list[Question], budgets: list[int]) -> None:
    rows = []
    ways: dict[str, dict] = {"The default budget": {}, "No passage": {"min_score": 1}}
    for name, options in (ways | {f"{size} tokens": {"budget": size} for size in budgets}).items():
        pairs = [
            (assistant.chat(x.text, max_new_tokens=ANSWER_TOKENS, **options), x.answer) for x in questions
        ]
        right = [is_right(answer.text, wanted) for answer, wanted in pairs]
        shown = [any(wanted in source.text for source in answer.sources) for answer, wanted in pairs]
        rows.append(
            [name, share(right), share(shown), f"{mean(answer.prompt_tokens for answer, _ in pairs):.0f}"]
        )
    print_table(["The model is given", "Right", "A source has the answer", "Tokens in the prompt"], rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--dtype", default="auto")
    options.add_argument("--sample", type=int, default=150, help="how many questions the model gets")
    options.add_argument("--budgets", type=int, nargs="*", default=[], help="other budgets to try")
    arguments = options.parse_args()
    source = "https://github.com/google-deepmind/xquad (the first 32 articles of xquad.en.json)"
    articles = json.loads(needed(arguments.data / "xquad/xquad_en_first32.json", source).read_bytes())["data"]
    part = "validation" if arguments.validation else "test"
    held = articles[:TUNING_ARTICLES] if arguments.validation else articles
    by_article = write_articles(held, arguments.out / part)[0 if arguments.validation else TUNING_ARTICLES :]
    questions = [question for own in by_article for question in own]
    with fw.AgentMemory(arguments.out / "memory.db") as store:
        (memory := store.tenant(part)).sync(arguments.out / part)
        report_declining(memory, questions)
        if sample := random.Random(1).sample(questions, min(arguments.sample, len(questions))):
            report_answers(
                fw.Assistant(memory, arguments.model, dtype=arguments.dtype), sample, arguments.budgets
            )


if __name__ == "__main__":
    main()
