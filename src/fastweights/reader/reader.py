"""`Reader`: a model that learns while it reads, with its memory in a folder.

A reader joins two parts. `ModelWithMemory` computes: it takes a state and a text, and gives losses and a new
state. `MemoryFolder` stores: it keeps states as numbered revisions, and logs how each was made. The reader
holds the current revision's state, and passes it from one to the other. Questions go to an `Answerer`, and
`verify` to replay.py.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import islice, takewhile
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from fastweights.agents.assistant import Answer
from fastweights.agents.assistant.local import LocalModel
from fastweights.agents.assistant.options import Messages
from fastweights.common.checks import check_range, check_sizes
from fastweights.common.errors import InputError
from fastweights.pretrained.loading import end_tokens
from fastweights.pretrained.sampling import Sampling, sample
from fastweights.reader.answering.answerer import Answerer, erase_forgotten
from fastweights.reader.answering.chats import SavedChat
from fastweights.reader.drafts import Draft, file_of, file_sources, is_edited_file
from fastweights.reader.folder import MemoryFolder, check_vacant, holds_memory
from fastweights.reader.forgetting import forget, forget_text, sources
from fastweights.reader.frozen_model import (
    FrozenModel,
    ModelSource,
    Text,
    loading_options,
)
from fastweights.reader.learning import ModelWithMemory, Reading
from fastweights.reader.log import UNNAMED, FolderPolicy, Log, LogEntry
from fastweights.reader.memory import Cursor, ReaderState, Tensors
from fastweights.reader.replay import by_hash, replay
from fastweights.reader.settings import Kind, OptimizerName, ReaderSettings
from fastweights.reader.sliding import allows_sliding
from fastweights.store.embedding import EmbedderSource

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_DEFAULT_POLICY = FolderPolicy(keep=8, probe_margin=0.1)


class Reader:
    """Reads one stream of text, and keeps what it learns as revisions in a folder. Make one with `open`.

    It is a context manager. Threads may share one; their calls take turns.

    Example:
        >>> text = "Ysolde Quarrington sailed to Kethramoor, where she mended the orrery. " * 8
        >>> with fw.Reader.open("memory", "HuggingFaceTB/SmolLM2-135M", window=64) as reader:
        ...     reader.read(text).accepted
        True
        >>> with fw.Reader.open("memory") as reader:  # later, or in another process
        ...     reader.revision, reader.score(text).loss < reader.score(text, memory=False).loss
        (1, True)
    """

    def __init__(
        self, folder: MemoryFolder, with_memory: ModelWithMemory, embedder: EmbedderSource | None = None
    ) -> None:
        self._folder, self._model = folder, with_memory
        self._probe_margin = folder.log.policy.probe_margin
        self._lock, self._closed = RLock(), False
        self._loaded_revision, self._loaded_state = 0, with_memory.blank
        self._answering: tuple[int, Tensors] = 0, {}
        base, settings = with_memory.base, with_memory.settings
        self._is_own_model = base.matches(folder.log.header["model"])
        if self._is_own_model or not settings.passages:
            self._state()  # A damaged revision is reported now, and not at the first use.
        # With passages the memory is off, as the model then answers best as it was trained.
        with_its_memory = () if settings.passages else (settings.window, self._predict)
        answering = LocalModel(base.view(frozen=False), base.tokenizer, *with_its_memory)
        self._answerer = Answerer(folder, answering, embedder)
        if folder.writable and any(entry.action == "forget" for entry in folder.log.entries):
            with suppress(InputError):  # A damaged chat is for `forget` to report.
                erase_forgotten(folder)  # A kill may have cut it short.

    @classmethod
    def open(
        cls,
        folder: str | PathLike[str],
        model: ModelSource | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        window: int | None = None,
        kind: Kind | None = None,
        slots: int | None = None,
        periods: Sequence[int] | None = None,
        retention: float | Sequence[float] | None = None,
        layers: Sequence[int] | None = None,
        rate: float | None = None,
        max_change: float | None = None,
        optimizer: OptimizerName | None = None,
        passages: bool | None = None,
        embedder: EmbedderSource | None = None,
        probe: str | None = None,
        probe_margin: float | None = None,
        keep: int | float | None = None,
        read_only: bool = False,
    ) -> Self:
        """Opens the memory in `folder`, or makes a new one there.

        An argument that is None takes the folder's recorded value or, for a new folder, the default. Once a
        folder is made, only `keep` can change. Another `probe_margin` then holds for this reader alone.

        Args:
            model: a causal model's Hugging Face name or folder, or a loaded one, which readers can share.
                It may be a converted model, or the folder of its memory.
            tokenizer: by default, the one saved with the model.
            device: where to load a named model: "cpu", "cuda:1" and so on. By default, a GPU if there is one.
            dtype: "float32", "bfloat16" or "float16", for a named model. By default, that of the folder's
                last read, or else float32 on a CPU and the saved type on a GPU.
            window: the most tokens that attention sees. Default 512, or a converted model's own. A Titans
                or Hope model takes none.
            kind: the memory: "slots", "mlps" (the model's MLPs learn) or "both". The default is slots, or
                both if you name a setting of the MLPs, which are those from `periods` to `optimizer`.
            slots: how many tokens the slot memory holds. Default 65,536, which is 39 MB.
            periods: for each level, the number of tokens between its steps. Each must divide the next. The
                first is the size of a chunk. Default `(256,)`, or half the window if that is less. With
                `kind="slots"`, one period may be given, as that size.
            retention: the factor by which a level's memory decays at each step, or one for each level.
                Default 0.998.
            layers: the indices of the blocks whose MLPs learn. From the top block down, they are assigned
                to the levels in turn. Default all.
            rate: ‖a chunk's step‖ / ‖the base weight‖, in each layer. Default 0.0016.
            max_change: the cap on a level's step, in the same measure. Default 0.02.
            optimizer: "whitened" (the default), which has no state, or "delta_momentum".
            passages: whether the folder keeps a copy of each text, which `ask` and `chat` quote from.
                Default True. The folder then grows with the text.
            embedder: what `ask` and `chat` search the passages with, as in `AgentMemory`. By default the one
                that last indexed them, or else all-MiniLM-L6-v2. With another, they are indexed again.
            probe: a text that is scored after each read, to see whether the memory has harmed the model.
            probe_margin: a read is rejected if it makes the probe's mean loss this many nats worse.
                Default 0.1. `math.inf` switches this guard off.
            keep: how many revisions keep their tensors. Default 8. `math.inf` keeps all.
            read_only: takes no lock, so it works beside a writer. It stays at the revision that it found,
                and cannot `read` or `rollback`. With another `model` than the folder's, it can only `ask` and
                `chat`.
        """
        path = Path(folder)
        options: dict[str, Any] = dict(window=window, periods=periods, retention=retention, layers=layers)
        options |= dict(rate=rate, max_change=max_change, optimizer=optimizer, probe=probe, passages=passages)
        options |= dict(kind=kind, slots=slots)
        given = {name: value for name, value in options.items() if value is not None}
        changes = FolderPolicy.changes(keep, probe_margin)
        if read_only and keep is not None:
            raise InputError("a read-only reader cannot change how many revisions are kept; leave out keep")
        loading = loading_options(model, device, dtype)

        if not (read_only or holds_memory(path)):
            check_vacant(path)
            base = FrozenModel.load(DEFAULT_MODEL if model is None else model, tokenizer, **loading)
            settings = ReaderSettings.choose(base.model, given)
            settings.check_all_apply(base.model)
            # An MLP's step would make the kept keys and values stale.
            slides = settings.kind == "slots" and allows_sliding(base)
            with_memory = ModelWithMemory(base, replace(settings, slides=slides))
            header = {"model": base.identity(), "settings": asdict(with_memory.settings)}
            return cls(
                MemoryFolder.create(path, Log(header, replace(_DEFAULT_POLICY, **changes))),
                with_memory,
                embedder,
            )

        with ExitStack() as on_failure:
            stored = MemoryFolder.open(path, read_only=read_only)
            on_failure.callback(stored.close)
            identity, settings = stored.log.header["model"], ReaderSettings(**stored.log.header["settings"])
            base = FrozenModel.of_folder(path, stored.log, model, tokenizer, **loading)
            if read_only and settings.passages and not base.matches(identity):
                settings = replace(settings, layers=[], slots=0, slides=False)  # It only answers.
            else:
                base.check_is(identity, path)
                settings.check_agrees(base.model, given)
            reader, policy = (
                cls(stored, ModelWithMemory(base, settings), embedder),
                replace(stored.log.policy, **changes),
            )
            reader._probe_margin = policy.probe_margin
            if not read_only:
                stored.set_keep(policy.keep)
            on_failure.pop_all()
        return reader

    @property
    def revision(self) -> int:
        """The current revision. 0 is the empty memory."""
        return self._folder.log.revision

    @property
    def kept(self) -> tuple[int, ...]:
        """The revisions that `rollback` and `fork` can go to."""
        return (0, *self._folder.log.kept)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._model.base.tokenizer

    def read(
        self,
        text: Text,
        *,
        source: str | PathLike[str] | None = None,
        replace: bool | None = None,
        special_tokens: bool = False,
        progress: bool = False,
    ) -> Reading:
        """Scores each chunk of `text` (a str, or token ids `[time]`), then learns it, and saves a revision.

        If a guard rejects the read, it is logged and raises `RejectedRead`, and the memory stays as it was.
        An empty text adds nothing. `source` names the text in the log, in answers and for `forget`. In a
        slot memory, another source than the last read's starts a new document, with an empty window.

        With `replace`, the text takes the place of those that were read under `source`. That is the default
        if `source` is the path of a file that was edited since, and `text` is all that it holds now.

        A str is plain text, even where it spells a special token. Set `special_tokens` for one that is your
        own markup, such as a chat template's. The log then records the hash of its ids.
        """
        if replace and source in (None, UNNAMED):
            raise InputError("a text replaces those of the same source; give source=")
        with self._using():
            self._folder.check_writable()
            base, file = self._model.base, file_of(None if source is None else str(source))
            source = self._logged(source)
            earlier = [read for read in self._folder.documents() if read.source == source]
            if special_tokens and isinstance(text, str) and base.has_special_tokens(text):
                text = base.ids(text, special_tokens)
            replaces = is_edited_file(file, text, earlier) if replace is None else replace and bool(earlier)
            draft = Draft(self._folder, self._model, self._state())
            if replaces:
                draft.remove(earlier, "Reading again" if progress else None)
            reading = draft.read(text, source, self._probe_margin, "Reading" if progress else None, file)
            if replaces or reading.tokens:
                draft.save()
                self._loaded_revision, self._loaded_state = self.revision, draft.state
            return reading

    def score(
        self,
        text: Text,
        *,
        memory: bool = True,
        source: str | None = None,
        special_tokens: bool = False,
        progress: bool = False,
    ) -> Reading:
        """The losses that `text` would have if it came next in the stream. Nothing is learned or saved.

        `memory=False` is the control: the base model with the same window, and with no writes.
        `special_tokens` is as in `read`, and so is `source` if it is given.
        """
        with self._using():
            ids, state = self._model.base.ids(text, special_tokens), self._state()
            if source is not None and self._folder.log.starts_document(self._logged(source)):
                state = self._model.end_document(state)
            if memory:
                return self._model.run(state, ids, False, "Scoring" if progress else None)[0]
            return self._model.run_without_memory(state, ids, "Without memory" if progress else None)

    def generate(
        self,
        prompt: Text = "",
        *,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int | None = None,
        special_tokens: bool = False,
        streamer: BaseStreamer | None = None,
    ) -> str:
        """Continues the stream and `prompt`, and returns the new text. Nothing is learned or saved.

        It stops early at the end of a document. A `temperature` of 0 takes the likeliest token.
        `special_tokens` is as in `read`, and `streamer` as in transformers' `generate`.
        """
        check_sizes(0, max_new_tokens=max_new_tokens)
        check_range(math.inf, temperature=temperature)
        sampling = Sampling(temperature=temperature, seed=seed)
        with self._using(), self._model.computing():
            base, made = self._model.base, []
            ids, stops = base.ids(prompt, special_tokens), end_tokens(base.tokenizer, base.model)
            tokens = sample(Cursor(self._model.memory, self._state()).read, ids, sampling)
            if streamer is not None:
                streamer.put(ids)
            for token in takewhile(lambda token: token not in stops, islice(tokens, max_new_tokens)):
                made.append(token)
                if streamer is not None:
                    streamer.put(torch.tensor([token]))
            if streamer is not None:
                streamer.end()
            return base.continuation(ids, made)

    def ask(self, question: str, **options: Any) -> Answer:
        """Answers from the passages that bear on `question`, or says that none does. Nothing is learned.

        In a folder that keeps no passages, the model answers from its memory alone, without sources.
        The options are those of `Assistant.ask`, but `max_new_tokens` is 128 by default.
        """
        with self._using():
            return self._answerer.ask(question, **options)

    def chat(self, messages: Messages, *, name: str | None = None, **options: Any) -> Answer:
        """Answers the last of `messages`, as `ask` does. What the user said earlier can be a source too.

        Args:
            messages: dicts of a "role" ("system", "user" or "assistant") and a "content", oldest first, or
                one str from the user.
            name: goes on with the chat of this name, and saves it in the folder. Give only the new messages.
                Without a name, nothing is kept between calls.
        """
        with self._using():
            return self._answerer.chat(messages, name=name, **options)

    def chat_history(self, name: str) -> list[dict[str, str]]:
        """The messages of the saved chat `name`, oldest first. It is empty if there is no such chat."""
        return [
            {"role": each.role, "content": each.content} for each in SavedChat(self._folder, name).messages()
        ]

    def forget(self, source: str | PathLike[str] | Text | None) -> int:
        """Takes back every text that was read under the name `source`, and returns how many there were.

        For a text that was read without a source, give the text itself, or None for all such texts.

        Other texts stay. It makes a new revision, and deletes the texts and each kept revision that holds
        one, so it cannot be undone. A source is refused if the current revision's weights have learned it.
        """
        with self._using():
            self._folder.check_writable()
            name = UNNAMED if source is None else str(source)
            if not (source is None or isinstance(source, PathLike | int) or name in sources(self._folder)):
                reads = self._folder.log.revisions().values()
                unnamed = {read.text_hash for read in reads if read.source is None}
                if found := unnamed & by_hash(self._model.base, [source], unnamed).keys():
                    return forget_text(self._folder, Draft(self._folder, self._model, self._state()), found)
            return forget(self._folder, name)

    def log(self) -> list[LogEntry]:
        """Every read, rejected read, rollback, fork and `forget`, oldest first."""
        return self._folder.log.hashed_entries()

    def rollback(self, revision: int) -> None:
        """Makes one of `kept` the current revision. Later ones stay for as long as `keep` allows."""
        with self._using():
            self._folder.rollback(revision)

    def fork(self, folder: str | PathLike[str], revision: int | None = None) -> Self:
        """Copies the log and `revision` (by default the current one) to a new folder, and opens that."""
        with self._using():
            self._check_own_model()
            with_memory = ModelWithMemory(self._model.base, self._model.settings)
            return type(self)(self._folder.fork(Path(folder), revision), with_memory, self._answerer.embedder)

    def verify(self, texts: Iterable[Text], *, progress: bool = False) -> int:
        """Checks that the current revision was made from `texts`, by reading them again.

        The texts may come in any order. Every kept file is checked against its hash too. Returns the number
        of reads that it replayed, or raises a ValueError that names the first revision which differs.
        """
        with self._using():
            self._folder.check_kept()
            return replay(self._folder.log, self._state(), self._model, texts, progress)

    def close(self) -> None:
        """Releases the folder to other writers. Every read is already saved."""
        with self._lock:
            self._closed = True
            self._answerer.close()
            self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock, torch.inference_mode(False):
            if self._closed:
                raise ValueError("this reader is closed; open its folder again")
            yield

    def _logged(self, source: str | PathLike[str] | None) -> str | None:
        """`source` as the log has it."""
        if source in (None, UNNAMED):
            return None
        return file_sources([str(source)], self._folder.documents())[str(source)]

    def _predict(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """A step of an answer from the memory alone, which has a window of its own."""
        if self._answering[0] != self.revision:
            # The end of the last text would otherwise still wait in the stream's window.
            self._answering = self.revision, self._model.end_document(self._state()).learned
        with self._model.computing():
            logits, cache = self._model.memory.predict(self._answering[1], ids, 1, cache)
        return logits[0], cache

    def _check_own_model(self) -> None:
        self._model.base.check_is(self._folder.log.header["model"], self._folder.path)

    def _state(self) -> ReaderState:
        """The current revision's state. It is loaded from the folder after opening and after a rollback."""
        self._check_own_model()
        if self._loaded_revision != self.revision:
            state = self._model.stored_state(self._folder.load(self.revision))
            self._loaded_revision, self._loaded_state = self.revision, state
        return self._loaded_state
