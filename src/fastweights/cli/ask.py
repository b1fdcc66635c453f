"""`fastweights ask` and `fastweights chat`: questions about a store, or about a folder that `read` wrote.

With a served model, nothing here imports torch.
"""

import json
import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from fastweights.agents.assistant import Answer, Assistant, Source
from fastweights.agents.assistant.endpoint import KEY_VARIABLE
from fastweights.agents.assistant.options import ContextLength, Options, checked_messages
from fastweights.agents.assistant.replies import ChatModel
from fastweights.agents.assistant.served import ServedModel
from fastweights.cli.options import Given, ModelCode, with_options
from fastweights.common.errors import InputError, Unavailable, is_small_install
from fastweights.common.integrity import check_finished
from fastweights.common.options import DtypeName, device_option, option
from fastweights.common.terminal import escaped, warn
from fastweights.store import AgentMemory

if TYPE_CHECKING:
    from fastweights.reader import Reader
    from fastweights.reader.answering.answerer import Answerer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOR_A_LOCAL_MODEL = ("--device", "--dtype", "--model-memory", "--rule", "--mixer")
_QUOTE_CHARACTERS, _PRINTED_SOURCES = 200, 5

_of_memory = partial(option, panel="What to answer from")
_of_model = partial(option, panel="The model")
_Json = Annotated[bool, Option("--json", help="Print each answer as one line of JSON, with whole passages.")]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The memory and the model, for `ask`, `chat` and `serve`."""

    store: Path = _of_memory(
        Path("memory.db"), "A store's file.", metavar="FILE", envvar="FASTWEIGHTS_STORE", path=True
    )
    tenant: str = _of_memory("default", "Whose memory in it.", metavar="NAME", envvar="FASTWEIGHTS_TENANT")
    memory: Path | None = _of_memory(None, "Or a folder that read wrote.", metavar="DIR", path=True)
    embedder: str | None = _of_memory(
        None,
        "What it is searched with: a folder, or a Hugging Face name. The memory keeps it.",
        metavar="NAME",
        shown="its own; all-MiniLM-L6-v2 at first",
        path=True,
    )
    model: str | None = _of_model(
        None,
        "A folder or a Hugging Face name. For ask and chat, it may be a name at --base-url.",
        metavar="NAME",
        shown="that of --memory, or SmolLM2-135M-Instruct",
        path=True,
    )
    base_url: str | None = _of_model(
        None,
        "A server, such as http://127.0.0.1:11434/v1. Its key is $FASTWEIGHTS_UPSTREAM_KEY.",
        metavar="URL",
    )
    context: ContextLength | None = _of_model(None, "The most tokens it can see.", shown="what it says")
    device: str = device_option(panel="The model")
    dtype: DtypeName = _of_model("auto", "The weights' type. auto is as saved, but float32 on a CPU.")
    code: ModelCode


@with_options()
def ask(
    context: Context,
    question: Annotated[str, Argument(help="In quotes.")],
    setup: Setup,
    chosen: Given[Options],
    as_json: _Json = False,
) -> None:
    """Answer a question from a store or a reader's folder, and show the sources."""
    checked_messages(question)
    _refuse_conflicts(context, setup)
    with _of_folder(setup.memory, setup) if setup.memory else _of_store(setup) as answerer:
        answer = _show(partial(answerer.ask, question, **chosen), as_json)
        if as_json or answer.prompt_tokens:
            return
        # A question in other words may score just too little, and a user can tell that from the passage.
        if nearest := answerer._nearest(question):
            note = f"The nearest passage, which a lower --min-score would use: {_cited(nearest)}"
        else:
            filler = "read" if setup.memory else "memory sync"
            note = f"This memory holds no text; give it some with fastweights {filler}."
        print(note, file=sys.stderr)


@with_options()
def chat(
    context: Context,
    setup: Setup,
    chosen: Given[Options],
    name: Annotated[str, Option(help="The chat to go on with. The memory keeps what you say.")] = "default",
    new: Annotated[bool, Option("--new", help="Delete that chat first.")] = False,
    system: Annotated[str | None, Option(help="A system message. A folder's chat keeps it.")] = None,
    as_json: _Json = False,
) -> None:
    """Talk about what a memory holds. Each line of the input is a turn, and Ctrl-D ends it."""
    _refuse_conflicts(context, setup)
    with ExitStack() as stack:
        answerer: Answerer | Assistant
        if setup.memory:
            from fastweights.reader.answering.chats import SavedChat
            from fastweights.reader.folder import MemoryFolder

            (saved := SavedChat(MemoryFolder.open(setup.memory, read_only=True), name)).check_writable()
            state = f"with {0 if new else len(saved.messages())} earlier messages"
            (answerer := stack.enter_context(_of_folder(setup.memory, setup))).prepare()
            if new:
                saved.delete()
        else:
            answerer = stack.enter_context(_of_store(setup, may_be_new=True))
            state = f"of which {escaped(setup.store)} remembers your turns"
            if new:
                answerer.forget_chat(name)
        if typed := sys.stdin.isatty():
            print(f"Chat {name!r}, {state}. Ctrl-D ends it.", file=sys.stderr)
        first = [] if system is None else [{"role": "system", "content": system}]
        for line in _turns(typed):
            turn = partial(answerer.chat, [*first, {"role": "user", "content": line}], name=name, **chosen)
            try:
                _show(turn, as_json)
            except (InputError, Unavailable) as error:
                if not typed:
                    raise
                print("error:", escaped(error), file=sys.stderr)


def refuse_typed(context: Context, flags: Container[str], reason: str) -> None:
    """Raises if one of `flags` is on the command line. A variable may be set for other commands."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.opts[0] in flags and source and source.name == "COMMANDLINE":
            raise InputError(f"{parameter.opts[0]} {reason}")


def _refuse_conflicts(context: Context, setup: Setup) -> None:
    if setup.memory:
        refuse_typed(context, ("--store", "--tenant"), "is for a store, and --memory is a folder; choose one")
    if setup.base_url is not None:
        refuse_typed(context, FOR_A_LOCAL_MODEL, "is not for a model that another server runs; leave it out")


def open_for_questions(memory: Path, setup: Setup) -> "Reader":
    """A reader that leaves the folder free for `read`, and still saves the index and chats."""
    from fastweights.cli.read import BaseOptions

    base = BaseOptions(model=setup.model, device=setup.device, dtype=setup.dtype, code=setup.code)
    reader = base.open_reader(memory, read_only=True, embedder=setup.embedder)
    reader._answerer.saves = reader._answerer.progress = True
    if not reader._folder.log.settings.passages:
        warn(f"{memory} keeps no passages, so answers have no sources, and may be made up")
    return reader


@contextmanager
def _of_store(setup: Setup, may_be_new: bool = False) -> Iterator[Assistant]:
    """With `may_be_new`, an unknown tenant gets no warning, as a chat can start one."""
    if not (file := setup.store).exists():
        raise InputError(
            f"{file} does not exist; make it with fastweights memory sync FOLDER, or give --store or --memory"
        )
    with AgentMemory(file, embedder=setup.embedder) as store:
        memory = store.tenant(setup.tenant)
        if not may_be_new and (tenants := store.tenants()) and setup.tenant not in tenants:
            warn(f"{file} has nothing for the tenant {setup.tenant}; check --tenant")
        yield Assistant(memory, _model(setup))


@contextmanager
def _of_folder(path: Path, setup: Setup) -> Iterator["Answerer"]:
    from fastweights.reader.answering.answerer import Answerer
    from fastweights.reader.folder import MemoryFolder

    folder = MemoryFolder.open(path, read_only=True)
    if setup.model and folder.log.settings.passages:  # Any model can answer from passages.
        with closing(Answerer(folder, _model(setup), setup.embedder)) as answerer:
            answerer.saves = answerer.progress = True
            yield answerer
        return
    if setup.base_url or setup.context:
        raise InputError(
            "--base-url and --context are not for the folder's own model; give --model, and a folder that "
            "keeps passages"
        )
    with open_for_questions(path, setup) as reader:
        yield reader._answerer


def _model(setup: Setup) -> ChatModel:
    if setup.base_url is not None:
        if setup.model is None:
            raise InputError("--base-url needs --model; give the name that its server has for one")
        return ServedModel(setup.model, setup.base_url, os.environ.get(KEY_VARIABLE), setup.context)
    if is_small_install():
        raise InputError(
            "a local model needs all of fastweights; install that, or give --base-url and --model"
        )
    from fastweights.agents.assistant.local import LocalModel
    from fastweights.pretrained.loading import quiet_loading

    check_finished(Path(name := setup.model or CHAT_MODEL))
    quiet_loading()
    with (code := setup.code.load()).explained():
        return LocalModel.load(name, None, setup.device, setup.dtype, setup.context, code)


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


def _show(answering: Callable[..., Answer], as_json: bool) -> Answer:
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


def _cited(source: Source) -> str:
    place = ", ".join(filter(None, (source.source or f"revision {source.revision}", source.heading)))
    quote = " ".join(source.text.split())
    quote = quote if len(quote) <= _QUOTE_CHARACTERS else f"{quote[:_QUOTE_CHARACTERS]}…"
    return escaped(f"{place} ({source.score:.2f}): {quote}")
