"""`Reader`: a model that learns while it reads, with its memory in a folder.

A reader joins two parts. `ModelWithMemory` computes: it takes a state and a text, and gives losses and a new
state. `MemoryFolder` stores: it keeps states as numbered revisions, and logs how each was made. The reader
holds the current revision's state, and passes it from one to the other. Changes go through changes.py,
questions to an `Answerer`, and `verify` to replay.py.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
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
from fastweights.common.checks import Amount, Count, check
from fastweights.common.errors import InputError
from fastweights.pretrained.loading import end_tokens
from fastweights.pretrained.sampling import Sampling, sample
from fastweights.reader.answering.answerer import Answerer, erase_forgotten
from fastweights.reader.answering.chats import SavedChat
from fastweights.reader.changes import Draft, file_of, file_sources, forgettable, is_edited_file
from fastweights.reader.folder import MemoryFolder, check_vacant, holds_memory
from fastweights.reader.frozen_model import FrozenModel, ModelSource, Text
from fastweights.reader.learning import ModelWithMemory, Reading, applicable, new_settings
from fastweights.reader.log import UNNAMED, Log, LogEntry
from fastweights.reader.memory import ReaderState, Tensors
from fastweights.reader.replay import by_hash, replay
from fastweights.reader.settings import split_settings
from fastweights.store.embedding import EmbedderSource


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

    def __init__(self, folder: MemoryFolder, base: FrozenModel, embedder: EmbedderSource | None) -> None:
        self._folder, self._base, self._probe_margin = folder, base, folder.log.probe_margin
        self._lock, self._closed = RLock(), False
        self._loaded: tuple[LogEntry | None, ReaderState] | None = None  # what made a revision, and its state
        self._ended: tuple[ReaderState, Tensors] | None = None  # a state, and what it knows at its text's end
        # An answer from passages is better without the memory, so only a folder without them uses it.
        settings = folder.log.settings
        with_memory = () if settings.passages else (settings.window, self._predict)
        answering = LocalModel(base.view(frozen=False), base.tokenizer, *with_memory)
        self._answerer = Answerer(folder, answering, embedder)
        if folder.writable and any(entry.action == "forget" for entry in folder.log.entries):
            with suppress(InputError):  # Only `forget` reports a damaged chat.
                erase_forgotten(folder)  # A kill may have cut the last erasure short.

    @classmethod
    def open(
        cls,
        folder: str | PathLike[str],
        model: ModelSource | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        embedder: EmbedderSource | None = None,
        read_only: bool = False,
        **settings: Any,
    ) -> Self:
        """Opens the memory in `folder`, or makes a new one there.

        A setting that is left out or None takes the folder's value or, for a new folder, the default. Once a
        folder is made, only `keep` can change. Another `probe_margin` then holds for this reader alone.

        Args:
            model: a causal model's Hugging Face name or folder, or a loaded one, which readers can share.
                It may be a converted model, or the folder of its memory.
            tokenizer: by default, the one saved with the model.
            device: where to load a named model: "cpu", "cuda:1" and so on. By default, a GPU if there is one.
            dtype: "float32", "bfloat16" or "float16", for a named model. By default, that of the folder's
                last read, or else float32 on a CPU and the saved type on a GPU.
            embedder: what `ask` and `chat` search the passages with, as in `AgentMemory`. By default the one
                that last indexed them, or else all-MiniLM-L6-v2. With another, they are indexed again.
            read_only: takes no lock, so it works beside a writer. It stays at the revision that it found,
                and changes nothing. With another `model` than the folder's, it can only `ask` and `chat`.

        Settings:
            window: the most tokens that attention sees. Default 512, or a converted model's own. A Titans
                or Hope model takes none.
            kind: the memory: "slots", "mlps" (the model's MLPs learn) or "both". The default is slots, or
                both if you name a setting of the MLPs, which are those from `periods` to `optimizer`.
            slots: how many tokens the slot memory holds. Default 65,536, which is 39 MB.
            periods: a list of one number, the tokens in a chunk, after which the MLPs take a step. Default
                `[256]`, or half the window if that is less. With `kind="slots"`, it sets only that size.
            retention: the factor by which the MLPs' memory decays at each step. Default 0.998.
            layers: the indices of the blocks whose MLPs learn. Default all.
            rate, max_change: a step's norm and its cap, as shares of the weight's. Default 0.0016 and 0.02.
            optimizer: "whitened", which is the only one.
            passages: whether the folder keeps a copy of each text, for `ask` and `chat`. Default True.
            probe: a text that is scored after each read, to see whether the memory has harmed the model.
            probe_margin: a read is rejected if it makes the probe's mean loss this many nats worse.
                Default 0.5 for slots alone, or else 0.1. `math.inf` switches this guard off.
            keep: how many revisions keep their tensors. Default 8. `math.inf` keeps all.
        """
        place, precision = (str("auto" if x is None else x).removeprefix("torch.") for x in (device, dtype))

        def load(stored: MemoryFolder | None) -> FrozenModel:
            return FrozenModel.load(stored, model, tokenizer, place, precision)

        return cls._open(Path(folder), load, embedder, read_only, **settings)

    @classmethod
    def _open(
        cls,
        path: Path,
        load: Callable[[MemoryFolder | None], FrozenModel],
        embedder: EmbedderSource | None = None,
        read_only: bool = False,
        **settings: Any,
    ) -> Self:
        """`open`, where `load` gives the base model for the folder, or for None if that is new."""
        given, limits = split_settings(settings)
        if read_only and "keep" in limits:
            raise InputError("a read-only reader cannot change how many revisions are kept; leave out keep")

        if not (read_only or holds_memory(path)):
            check_vacant(path)
            base = load(None)
            with_memory = ModelWithMemory(base, new_settings(base, given))
            log = Log.new(base.identity(), with_memory.settings, **limits)
            reader = cls(MemoryFolder.create(path, log), base, embedder)
            reader._model = with_memory
            return reader

        with ExitStack() as on_failure:
            folder = MemoryFolder.open(path, read_only=read_only)
            on_failure.callback(folder.close)
            log, reader = folder.log, cls(folder, base := load(folder), embedder)
            only_answers = read_only and log.settings.passages and not base.is_model_of(folder)
            if not only_answers:
                reader._state()  # Another model or a damaged revision is reported now, not at the first use.
                log.settings.check_agrees(applicable(base.model, given, log.settings.kind))
            reader._probe_margin = limits.get("probe_margin", log.probe_margin)
            if limits.get("keep", log.keep) != log.keep:
                folder.commit(replace(log, keep=limits["keep"]))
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
        return self._base.tokenizer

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
            draft = Draft(self._folder, self._model, self._state())
            file, source = file_of(None if source is None else str(source)), self._logged(source)
            earlier = [read for read in self._folder.log.documents() if read.source == source]
            text = self._base.marked(text) if special_tokens else text
            replaces = is_edited_file(file, text, earlier) if replace is None else replace and bool(earlier)
            if replaces:
                draft.remove(earlier, "Reading again" if progress else None)
            reading = draft.read(text, source, self._probe_margin, "Reading" if progress else None, file)
            if replaces or reading.tokens:
                draft.save()
                self._loaded = self._folder.log.entries[-1], draft.state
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
            ids, state = self._base.ids(text, special_tokens), self._state()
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
        check(Count, max_new_tokens=max_new_tokens)
        check(Amount, temperature=temperature)
        sampling = Sampling(temperature=temperature, seed=seed)
        with self._using(), self._model.computing():
            base, read = self._base, self._model.memory.continuing(self._state())
            ids, stops = base.ids(prompt, special_tokens), end_tokens(base.tokenizer, base.model)
            tokens = takewhile(lambda token: token not in stops, sample(read, ids, sampling))
            if streamer is None:
                return base.continuation(ids, list(islice(tokens, max_new_tokens)))
            made = []
            streamer.put(ids)
            for token in islice(tokens, max_new_tokens):
                made.append(token)
                streamer.put(torch.tensor([token]))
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

        The arguments are those of `Assistant.chat`, but a chat with a `name` is saved whole in the folder.
        """
        with self._using():
            return self._answerer.chat(messages, name=name, **options)

    def chat_history(self, name: str) -> list[dict[str, str]]:
        """The messages of the saved chat `name`, oldest first. It is empty if there is no such chat."""
        saved = SavedChat(self._folder, name).messages()
        return [{"role": message.role, "content": message.content} for message in saved]

    def forget(self, source: str | PathLike[str] | Text | None) -> int:
        """Takes back every text that was read under the name `source`, and returns how many there were.

        For a text that was read without a source, give the text itself, or None for all such texts.

        Other texts stay. It makes a new revision, and deletes the texts and each kept revision that holds
        one, so it cannot be undone. A source is refused if the current revision's weights have learned it.
        """
        with self._using():
            log, name = self._folder.log, UNNAMED if source is None else str(source)
            if not (source is None or isinstance(source, PathLike | int) or name in log.sources()):
                unnamed = {read.text_hash for read in log.revisions().values() if read.source is None}
                if found := unnamed & by_hash(self._base, [source], unnamed).keys():
                    return Draft(self._folder, self._model, self._state()).forget(UNNAMED, found)
            return Draft(self._folder).forget(forgettable(log, name))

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
            self._base.check_is_model_of(self._folder)
            return type(self)(self._folder.fork(Path(folder), revision), self._base, self._answerer.embedder)

    def verify(self, texts: Iterable[Text], *, progress: bool = False) -> int:
        """Checks that the current revision was made from `texts`, by reading them again.

        The texts may come in any order. Every kept file is checked against its hash too. Returns the number
        of reads that it replayed, or raises a ValueError that names the first revision which differs.
        """
        with self._using():
            self._folder.check_kept()
            return replay(self._folder.log, self._state(), self._base, texts, progress)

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
        return file_sources([str(source)], self._folder.log.documents())[str(source)]

    def _predict(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """A step of an answer from the memory alone, which has a window of its own."""
        state = self._state()
        if self._ended is None or self._ended[0] is not state:
            # The end of the last text would otherwise still wait in the stream's window.
            self._ended = state, self._model.end_document(state).learned
        with self._model.computing():
            logits, cache = self._model.memory.predict(self._ended[1], ids, 1, cache)
        return logits[0], cache

    @cached_property
    def _model(self) -> ModelWithMemory:
        self._base.check_is_model_of(self._folder)
        return ModelWithMemory(self._base, self._folder.log.settings)

    def _state(self) -> ReaderState:
        """The current revision's state. It is loaded from the folder after opening and after a rollback."""
        made_by = self._folder.log.revisions().get(self.revision)
        if self._loaded is None or self._loaded[0] != made_by:
            self._loaded = made_by, self._model.stored_state(self._folder.load(self.revision))
        return self._loaded[1]
