"""`fastweights ask` and `fastweights chat`: questions about what a memory has read."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastweights.cli.options import (
    BaseModel,
    Device,
    Dtype,
    Memory,
    MixerCode,
    ModelMemoryCode,
    RuleCode,
    expand_home,
)
from fastweights.cli.read import model_code, open_reader
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, warn

if TYPE_CHECKING:
    from fastweights.models.user_code import UserCode
    from fastweights.reader import Answer, Reader, Source

Embedder = Annotated[
    str | None,
    Option(
        help="What the passages are searched with: a folder, or a Hugging Face name. The memory keeps it.",
        metavar="NAME",
        show_default="its own; all-MiniLM-L6-v2 at first",
        callback=expand_home,
    ),
]
_Tokens = Annotated[int, Option(min=1, help="The most tokens in an answer.")]
_Temperature = Annotated[float, Option(min=0, help="Randomness; 0 always takes the likeliest token.")]
_Seed = Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes a random answer repeatable.")]
_MinScore = Annotated[
    float | None,
    Option(
        min=0, max=1, help="The relevance that a passage needs. 0 always asks the model.", show_default="0.43"
    ),
]
_Json = Annotated[bool, Option("--json", help="Print each answer as one line of JSON, with whole passages.")]

_QUOTE_CHARACTERS = 200


def ask(
    question: Annotated[str, Argument(help="In quotes.")],
    memory: Memory,
    model: BaseModel = None,
    embedder: Embedder = None,
    tokens: _Tokens = 128,
    temperature: _Temperature = 0.0,
    seed: _Seed = None,
    min_score: _MinScore = None,
    as_json: _Json = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Answer a question from what a memory has read, and show the sources."""
    from fastweights.reader.answering.chats import checked_messages

    checked_messages(question)
    options, code = _options(tokens, temperature, seed, min_score), model_code(model_memory, rule, mixers)
    with open_for_questions(memory, model, code, device, dtype, embedder) as reader:
        answer = _show(partial(reader.ask, question, **options), as_json)
        if not (as_json or answer.prompt_tokens):
            _say_why_declined(reader, question)


def chat(
    memory: Memory,
    name: Annotated[
        str, Option(help="The chat to go on with. It is saved in the memory's folder.")
    ] = "default",
    new: Annotated[bool, Option("--new", help="Delete that chat first.")] = False,
    system: Annotated[str | None, Option(help="A system message, which the chat keeps.")] = None,
    model: BaseModel = None,
    embedder: Embedder = None,
    tokens: _Tokens = 128,
    temperature: _Temperature = 0.0,
    seed: _Seed = None,
    min_score: _MinScore = None,
    as_json: _Json = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Talk about what a memory has read. Each line of the input is a turn, and Ctrl-D ends it."""
    from fastweights.reader.answering.chats import SavedChat
    from fastweights.reader.folder import MemoryFolder

    options, code = _options(tokens, temperature, seed, min_score), model_code(model_memory, rule, mixers)
    saved, typed = SavedChat(MemoryFolder.open(memory, read_only=True), name), sys.stdin.isatty()
    saved.check_writable()
    earlier = [] if new else saved.messages()
    with open_for_questions(memory, model, code, device, dtype, embedder) as reader:
        reader._answerer.prepare()
        if new:
            saved.delete()
        if typed:
            print(f"Chat {name!r}, with {len(earlier)} earlier messages. Ctrl-D ends it.", file=sys.stderr)
        first = [] if system is None else [{"role": "system", "content": system}]
        for line in _turns(typed):
            turn = partial(reader.chat, [*first, {"role": "user", "content": line}], name=name, **options)
            try:
                _show(turn, as_json)
            except InputError as error:
                if not typed:
                    raise
                print("error:", escaped(error), file=sys.stderr)


def open_for_questions(
    memory: Path, model: str | None, code: "UserCode", device: str, dtype: str, embedder: str | None = None
) -> "Reader":
    """A reader that leaves the folder free for `read`, and still saves the index and chats."""
    reader = open_reader(memory, model, code, device, dtype, read_only=True, embedder=embedder)
    reader._answerer.saves = reader._answerer.progress = True
    if not reader._model.settings.passages:
        warn(f"{memory} keeps no passages, so answers have no sources, and may be made up")
    return reader


def _options(tokens: int, temperature: float, seed: int | None, min_score: float | None) -> dict[str, Any]:
    from fastweights.reader.answering.replies import Options

    given = dict(max_new_tokens=tokens, temperature=temperature, seed=seed, min_score=min_score)
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    Options(**options)  # A mistake is reported before the model is loaded.
    return options


def _turns(typed: bool) -> Iterator[str]:
    """The input's lines that are not blank."""
    if typed:
        with suppress(ImportError):  # Windows has none.
            import readline  # noqa: F401 (it gives `input` line editing)
    while True:
        try:
            line = input("> " if typed and sys.stdout.isatty() else "")
        except EOFError:
            return
        except UnicodeError:
            raise InputError(f"the input is not {sys.stdin.encoding} text; convert it to that") from None
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _show(answering: Callable[..., "Answer"], as_json: bool) -> "Answer":
    """Prints the answer as it is made, and then its sources."""
    if as_json:
        print(json.dumps(asdict(answer := answering())), flush=True)
        return answer
    answer = answering(on_text=lambda piece: print(escaped(piece, keep="\n\t"), end="", flush=True))
    print(" …" * (answer.finish_reason == "length"))
    for number, source in enumerate(answer.sources, 1):
        print(f"  [{number}] {_cited(source)}")
    sys.stdout.flush()
    return answer


def _say_why_declined(reader: "Reader", question: str) -> None:
    """A question in other words may score just too little, and a user can tell that from the passage."""
    if (nearest := reader._answerer.nearest(question)) is None:
        print("This memory holds no text; give it some with fastweights read.", file=sys.stderr)
    else:
        print(f"The nearest passage, which a lower --min-score would use: {_cited(nearest)}", file=sys.stderr)


def _cited(source: "Source") -> str:
    place = ", ".join(filter(None, (source.source or f"revision {source.revision}", source.heading)))
    quote = " ".join(source.text.split())
    quote = quote if len(quote) <= _QUOTE_CHARACTERS else f"{quote[:_QUOTE_CHARACTERS]}…"
    return escaped(f"{place} ({source.score:.2f}): {quote}")
