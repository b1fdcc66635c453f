"""What a `Reader` gains from reading the same facts many times, and what junk does to it.

python benchmarks/reader_repetition.py DATA --out runs/reader --kind mlps
"""

import itertools
import random
import shutil
from functools import partial

from experiments import TEST_BOOK, VALIDATION_BOOK, copy_books, parser, print_table

import fastweights as fw

NAMES = [
    " ".join(name)
    for name in itertools.product(
        ["Ysolde", "Brannoch", "Tamsin", "Leofric"], ["Quarrington", "Velde", "Orlovsky", "Marsh", "Okafor"]
    )
]
WINDOW, JUNK_TOKENS = 512, 2048


def attempt(reader: fw.Reader, ids: list[int]) -> fw.reader.Reading:
    try:
        return reader.read(ids)
    except fw.reader.RejectedRead as error:
        return error.reading


def ask(reader: fw.Reader, facts: dict[str, str], shown: bool = False) -> list[str]:
    """Exact answers, and their mean loss with and without memory. `shown` puts each fact in its prompt."""
    right, losses = 0, {True: 0.0, False: 0.0}
    for question, answer in facts.items():
        prompt = f" {question}{answer}." * shown + f" {question}"
        count = len(reader.tokenizer.encode(answer, add_special_tokens=False))
        for memory in losses:
            losses[memory] += reader.score(prompt + answer, memory=memory).losses[-count:].sum().item()
        right += reader.generate(prompt, max_new_tokens=count) == answer
    return [f"{right}/{len(facts)}", *(f"{loss / len(facts):.1f}" for loss in losses.values())]


def recall(reader: fw.Reader, filler: list[int], readings: list[int], rng: random.Random) -> None:
    """Each reading has the facts in a new order, and then a window of book text, so none can be copied."""
    facts = {f"The locker of {name} has the number": f" {rng.randrange(1000, 10000)}" for name in NAMES}
    rows = [["In the window", *ask(reader, facts, shown=True)]]
    for count in range(1, max(readings) + 1):
        text = "".join(f" {question}{facts[question]}." for question in rng.sample(sorted(facts), len(facts)))
        ids = reader.tokenizer.encode(text, add_special_tokens=False)
        reading = attempt(reader, ids + filler[(count - 1) * WINDOW : count * WINDOW])
        if not reading.accepted:
            rows.append([f"Read {count}×", reading.verdict])
            break
        if count in readings:
            # Numbers that it never read show how much of the gain is only the sentences' form.
            others = {question: f" {rng.randrange(1000, 10000)}" for question in facts}
            rows.append([f"Read {count}×", *ask(reader, facts), ask(reader, others)[1]])
    print_table(["Facts", "Exact", "Nats an answer", "Without memory", "Other numbers"], rows)


def junk(reader: fw.Reader, book: list[int], rng: random.Random) -> None:
    encode = partial(reader.tokenizer.encode, add_special_tokens=False)
    texts = {
        "A repeated token": encode(" the") * JUNK_TOKENS,
        "Random bytes": encode(rng.randbytes(JUNK_TOKENS).decode("latin-1"))[:JUNK_TOKENS],
    }
    rows = []
    for name, ids in texts.items():
        reader.rollback(0)
        verdict = attempt(reader, ids).verdict
        # The first window still holds junk, with or without the memory.
        after, before = (reader.score(book, memory=on).losses[WINDOW:].mean() for on in (True, False))
        rows.append([name, verdict, f"{reader.log()[-1].probe:+.3f}", f"{after / before - 1:+.2%}"])
    print_table(["Junk", "Verdict", "Probe", "Loss on a book"], rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options.add_argument("--readings", type=int, nargs="*", default=[1, 4, 16], help="none for junk alone")
    options.add_argument("--kind", default="slots")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    book = copy_books(arguments.data, arguments.out / "books")[
        VALIDATION_BOOK if arguments.validation else TEST_BOOK
    ]
    shutil.rmtree(folder := arguments.out / "facts", ignore_errors=True)
    with fw.Reader.open(folder, arguments.model, window=WINDOW, kind=arguments.kind) as reader:
        text = book.read_text("utf-8")[20_000:]
        filler = reader.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if arguments.readings:
            recall(reader, filler, arguments.readings, random.Random(arguments.seed))
        junk(reader, filler[: 3 * WINDOW], random.Random(arguments.seed))


if __name__ == "__main__":
    main()
