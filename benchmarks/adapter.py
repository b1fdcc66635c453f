"""Whether a frozen model with `attach_memory` recalls a pass key from beyond its window.

    python benchmarks/adapter.py DATA --out runs/adapter

The control is the same adapter, trained as long with its writes off. A trained adapter is kept.
"""

import random
import time
from contextlib import nullcontext
from functools import partial

import torch
from experiments import TEST_BOOK, TRAINING_BOOKS, VALIDATION_BOOK, copy_books, parser, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import fastweights as fw

WINDOW, DIGITS = 16, 4
# One key in ten is kept for the test.
KEYS = random.Random(0).sample(range(10**DIGITS), 10**DIGITS)
TEST_KEYS, TRAINING_KEYS = KEYS[: len(KEYS) // 10], KEYS[len(KEYS) // 10 :]


def samples(encode, filler: list[int], keys: list[int], length: int, count: int, seed: int) -> torch.Tensor:
    """`[count, length]`. Each ends with its key, which is stated once, before the last window."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        key = " ".join(f"{rng.choice(keys):0{DIGITS}}")
        fact, question = encode(f" The pass key is {key}."), encode(f" The pass key is {key}")
        room = length - len(fact) - len(question)
        start, depth = rng.randrange(len(filler) - room), rng.randint(0, length - WINDOW - len(fact))
        text = filler[start : start + room]
        rows.append(text[:depth] + fact + text[depth:] + question)
    return torch.tensor(rows)


def train(model, rows: torch.Tensor, arguments, folder) -> None:
    def collate(batch: list[torch.Tensor]) -> dict:
        ids, last = torch.stack(batch), torch.arange(-DIGITS - 1, 0)
        return {"input_ids": ids, "labels": ids[:, last], "logits_to_keep": last}

    settings = TrainingArguments(
        folder,
        max_steps=arguments.steps,
        per_device_train_batch_size=8,
        learning_rate=arguments.lr,
        warmup_steps=10,
        activation_checkpointing=True,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=20,
        save_strategy="no",
        disable_tqdm=True,
        seed=arguments.seed,
    )
    Trainer(model, settings, collate, rows).train()


@torch.no_grad()
def recalled(model, rows: torch.Tensor) -> int:
    """How many keys are right in every digit."""
    right = 0
    for batch in rows.split(10):
        cache = None
        for piece in batch[:, :-1].split(16 * WINDOW, 1):
            output = model(piece, cache=cache, use_cache=True, logits_to_keep=torch.arange(-DIGITS, 0))
            cache = output.cache
        right += int((output.logits.argmax(-1) == batch[:, -DIGITS:]).all(1).sum())
    return right


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="distilbert/distilgpt2")
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--lr", type=float, default=1.5e-3)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--cases", nargs="+", choices=["memory", "control"], default=["memory", "control"])
    options.add_argument("--lengths", type=int, nargs="+", default=[32, 64, 128])
    options.add_argument("--samples", type=int, default=100)
    arguments = options.parse_args()
    books = copy_books(arguments.data, arguments.out / "books")
    encode = partial(AutoTokenizer.from_pretrained(arguments.model).encode, add_special_tokens=False)
    scored_book = VALIDATION_BOOK if arguments.validation else TEST_BOOK
    training_text, scored_text = (
        encode(" ".join(books[name].read_text("utf-8").split()), verbose=False)
        for name in (TRAINING_BOOKS[2], scored_book)
    )

    table = []
    for case in arguments.cases:
        set_seed(arguments.seed)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        folder = arguments.out / f"{case}-{arguments.steps}-{arguments.lr}-{arguments.seed}"
        if (folder / "seconds.txt").exists():
            fw.load_memory(model, folder)
        else:
            fw.attach_memory(model, window=WINDOW)
            start, count = time.process_time(), 8 * arguments.steps
            with fw.writes_disabled(model) if case == "control" else nullcontext():
                rows = samples(encode, training_text, TRAINING_KEYS, 2 * WINDOW, count, arguments.seed)
                train(model, rows, arguments, folder)
            fw.save_memory(model, folder)
            (folder / "seconds.txt").write_text(f"{time.process_time() - start:.0f}")
        for writes in (True, False) if case == "memory" else (False,):
            row = [case, "on" if writes else "off", (folder / "seconds.txt").read_text()]
            with nullcontext() if writes else fw.writes_disabled(model):
                for length in arguments.lengths if writes else arguments.lengths[:1]:
                    rows = samples(encode, scored_text, TEST_KEYS, length, arguments.samples, seed=length)
                    row.append(f"{recalled(model.eval(), rows)}/{arguments.samples}")
            table.append(row)
    print_table(["Trained as", "Writes", "Seconds", *arguments.lengths], table)


if __name__ == "__main__":
    main()
