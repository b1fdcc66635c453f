"""`fastweights ask` and `fastweights chat`: questions about a store, or about a folder that `read` wrote.

With a served model, nothing here imports torch.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from fastweights.cli.options import (
    Device,
    Dtype,
    MixerCode,
    ModelMemoryCode,
    RuleCode,
    expand_home,
    user_code,
)
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped, warn

if TYPE_CHECKING:
    from fastweights.agents.assistant import Answer, Assistant, Source
    from fastweights.agents.assistant.replies import ChatModel
    from fastweights.models.user_code import UserCode
    from fastweights.reader import Reader
    from fastweights.reader.answering.answerer import Answerer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_of_memory = partial(Option, callback=expand_home, rich_help_panel="What to answer from")
_of_model = partial(Option, rich_help_panel="The model")
_Store = Annotated[Path, _of_memory(help="A store's file.", metavar="FILE", envvar="FASTWEIGHTS_STORE")]
_Tenant = Annotated[
    str, _of_memory(help="Whose memory in it.", metavar="NAME", envvar="FASTWEIGHTS_TENANT", callback=None)
]
_Folder = Annotated[Path | None, _of_memory(help="Or a folder that read wrote.", metavar="DIR")]
_Embedder = Annotated[
    str | None,
    _of_memory(
        help="What it is searched with: a folder, or a Hugging Face name. The memory keeps it.",
        metavar="NAME",
        show_default="its own; all-MiniLM-L6-v2 at first",
    ),
]
_Model = Annotated[
    str | None,
    _of_model(
        help="A folder, a Hugging Face name, or its name at --base-url.",
        metavar="NAME",
        show_default="SmolLM2-135M-Instruct, or that of --memory",
        callback=expand_home,
    ),
]
_BaseUrl = Annotated[
    str | None,
    _of_model(
        help="A server, such as http://127.0.0.1:11434/v1. Its key is $FASTWEIGHTS_UPSTREAM_KEY.",
        metavar="URL",
    ),
]
_Length = Annotated[
    int | None,
    _of_model("--context", min=64, help="The most tokens that it can see.", show_default="what it says"),
]
_Tokens = Annotated[
    int | None, Option(min=1, help="The most tokens in an answer.", show_default="512, or 128 with --memory")
]
_Budget = Annotated[
    int | None, Option(min=50, help="The most tokens of sources.", show_default="what suits the model")
]
_Temperature = Annotated[float, Option(min=0, help="Randomness; 0 always takes the likeliest token.")]
_Seed = Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes a random answer repeatable.")]
_MinScore = Annotated[
    float | None,
    Option(
        min=0,
        max=1,
        help="The relevance that a source needs. 0 always asks the model.",
        show_default="0.15, or 0.35 for a tiny model",
    ),
]
_Json = Annotated[bool, Option("--json", help="Print each answer as one line of JSON, with whole passages.")]

_STORE, _TENANT = Path("memory.db"), "default"
_QUOTE_CHARACTERS, _PRINTED_SOURCES = 200, 5


def ask(
    command: Context,
    question: Annotated[str, Argument(help="In quotes.")],
    store: _Store = _STORE,
    tenant: _Tenant = _TENANT,
    memory: _Folder = None,
    embedder: _Embedder = None,
    model: _Model = None,
    base_url: _BaseUrl = None,
    context: _Length = None,
    tokens: _Tokens = None,
    budget: _Budget = None,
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
    """Answer a question from a store or a reader's folder, and show the sources."""
    from fastweights.agents.assistant.options import checked_messages

    checked_messages(question)
    options = _options(tokens, budget, temperature, seed, min_score)
    chosen = _Chosen(model, base_url, context, device, dtype, (model_memory, rule, mixers))
    _check_one_memory(command, memory)
    opened = _of_folder(memory, embedder, chosen) if memory else _of_store(store, tenant, embedder, chosen)
    with opened as answerer:
        answer = _show(partial(answerer.ask, question, **options), as_json)
        if as_json or answer.prompt_tokens:
            return
        # A question in other words may score just too little, and a user can tell that from the passage.
        if nearest := answerer._nearest(question):
            note = f"The nearest passage, which a lower --min-score would use: {_cited(nearest)}"
        else:
            filler = "read" if memory else "memory sync"
            note = f"This memory holds no text; give it some with fastweights {filler}."
        print(note, file=sys.stderr)


def chat(
    command: Context,
    store: _Store = _STORE,
    tenant: _Tenant = _TENANT,
    memory: _Folder = None,
    embedder: _Embedder = None,
    name: Annotated[str, Option(help="The chat to go on with. The memory keeps what you say.")] = "default",
    new: Annotated[bool, Option("--new", help="Delete that chat first.")] = False,
    system: Annotated[str | None, Option(help="A system message. A folder's chat keeps it.")] = None,
    model: _Model = None,
    base_url: _BaseUrl = None,
    context: _Length = None,
    tokens: _Tokens = None,
    budget: _Budget = None,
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
    """Talk about what a memory holds. Each line of the input is a turn, and Ctrl-D ends it."""
    options, typed = _options(tokens, budget, temperature, seed, min_score), sys.stdin.isatty()
    chosen = _Chosen(model, base_url, context, device, dtype, (model_memory, rule, mixers))
    _check_one_memory(command, memory)
    with ExitStack() as stack:
        answerer: Answerer | Assistant
        if memory:
            from fastweights.reader.answering.chats import SavedChat
            from fastweights.reader.folder import MemoryFolder

            (saved := SavedChat(MemoryFolder.open(memory, read_only=True), name)).check_writable()
            state = f"with {0 if new else len(saved.messages())} earlier messages"
            (answerer := stack.enter_context(_of_folder(memory, embedder, chosen))).prepare()
            if new:
                saved.delete()
        else:
            answerer = stack.enter_context(_of_store(store, tenant, embedder, chosen))
            state = f"of which {escaped(store)} remembers your turns"
            if new:
                answerer.forget_chat(name)
        if typed:
            print(f"Chat {name!r}, {state}. Ctrl-D ends it.", file=sys.stderr)
        first = [] if system is None else [{"role": "system", "content": system}]
        for line in _turns(typed):
            turn = partial(answerer.chat, [*first, {"role": "user", "content": line}], name=name, **options)
            try:
                _show(turn, as_json)
            except (InputError, Unavailable) as error:
                if not typed:
                    raise
                print("error:", escaped(error), file=sys.stderr)


def open_for_questions(
    memory: Path, model: str | None, code: "UserCode", device: str, dtype: str, embedder: str | None = None
) -> "Reader":
    """A reader that leaves the folder free for `read`, and still saves the index and chats."""
    from fastweights.cli.read import open_reader

    reader = open_reader(memory, model, code, device, dtype, read_only=True, embedder=embedder)
    reader._answerer.saves = reader._answerer.progress = True
    if not reader._model.settings.passages:
        warn(f"{memory} keeps no passages, so answers have no sources, and may be made up")
    return reader


@dataclass(frozen=True)
class _Chosen:
    """The options that choose the model."""

    name: str | None
    base_url: str | None
    context: int | None
    device: str
    dtype: str
    own_parts: tuple[str | None, str | None, list[str] | None]

    def code(self) -> "UserCode":
        return user_code(*self.own_parts, "--model-memory")

    def loaded(self) -> "ChatModel":
        from fastweights.agents.assistant.assistant import chat_model

        load = partial(chat_model, context=self.context, device=self.device, dtype=self.dtype)
        if self.base_url is not None:
            from fastweights.agents.assistant.endpoint import KEY_VARIABLE

            if self.name is None or any(self.own_parts):
                raise InputError("--base-url needs --model; give only the name that its server has for one")
            return load(self.name, self.base_url, os.environ.get(KEY_VARIABLE))
        from fastweights.common.integrity import check_finished
        from fastweights.pretrained.loading import quiet_loading

        check_finished(Path(name := self.name or CHAT_MODEL))
        quiet_loading()
        with (code := self.code()).explained():
            return load(name, None, None, code=code)


def _check_one_memory(command: Context, folder: Path | None) -> None:
    """A variable may be set for other commands, so only the command line counts."""
    for name in ("store", "tenant") if folder else ():
        if (source := command.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise InputError(f"--{name} is for a store, and --memory names a folder; choose one")


@contextmanager
def _of_store(file: Path, tenant: str, embedder: str | None, model: _Chosen) -> Iterator["Assistant"]:
    from fastweights.agents.assistant import Assistant
    from fastweights.store import AgentMemory

    if not file.exists():
        raise InputError(
            f"{file} does not exist; make it with fastweights memory sync FOLDER, or give --store or --memory"
        )
    with AgentMemory(file, embedder=embedder) as store:
        memory = store.tenant(tenant)
        if (tenants := store.tenants()) and tenant not in tenants:
            warn(f"{file} has nothing for the tenant {tenant}; check --tenant")
        yield Assistant(memory, model.loaded())


@contextmanager
def _of_folder(path: Path, embedder: str | None, model: _Chosen) -> Iterator["Answerer"]:
    from fastweights.reader.answering.answerer import Answerer, keeps_passages
    from fastweights.reader.folder import MemoryFolder

    folder = MemoryFolder.open(path, read_only=True)
    if model.name and keeps_passages(folder):  # Any model can answer from passages.
        with closing(Answerer(folder, model.loaded(), embedder)) as answerer:
            answerer.saves = answerer.progress = True
            yield answerer
        return
    if model.base_url or model.context:
        raise InputError(
            "--base-url and --context are not for the folder's own model; give --model, and a folder that "
            "keeps passages"
        )
    with open_for_questions(path, model.name, model.code(), model.device, model.dtype, embedder) as reader:
        yield reader._answerer


def _options(
    tokens: int | None, budget: int | None, temperature: float, seed: int | None, min_score: float | None
) -> dict[str, Any]:
    from fastweights.agents.assistant.options import Options

    given = dict(
        max_new_tokens=tokens, budget=budget, temperature=temperature, seed=seed, min_score=min_score
    )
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
    shown = []

    def show(piece: str) -> None:
        shown.append(piece)
        print(escaped(piece, keep="\n\t"), end="", flush=True)

    try:
        answer = answering(on_text=show)
    except (InputError, Unavailable):
        print(end="\n" * bool(shown), flush=True)  # The error gets a line of its own.
        raise
    print(" …" * (answer.finish_reason == "length"))
    for number, source in enumerate(answer.sources[:_PRINTED_SOURCES], 1):
        print(f"  [{number}] {_cited(source)}")
    if (more := len(answer.sources) - _PRINTED_SOURCES) > 0:
        print(f"  and {more} more, which --json lists")
    sys.stdout.flush()
    return answer


def _cited(source: "Source") -> str:
    place = ", ".join(filter(None, (source.source or f"revision {source.revision}", source.heading)))
    quote = " ".join(source.text.split())
    quote = quote if len(quote) <= _QUOTE_CHARACTERS else f"{quote[:_QUOTE_CHARACTERS]}…"
    return escaped(f"{place} ({source.score:.2f}): {quote}")
