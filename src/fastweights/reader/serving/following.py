"""A read-only reader that keeps up with its folder, while other commands read into it and forget.

A read-only `Reader` stays at the revision that it found, so this one is given the latest log before each
answer. The log is also looked at before each piece of an answer is passed on: once `forget` or a rollback
has returned, nothing more comes from the revision that held the text.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fastweights.agents.assistant.options import Chat
from fastweights.agents.serve.errors import ApiError, Json
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped
from fastweights.data.passages import fits
from fastweights.layers.base import has_writes
from fastweights.reader import Answer, Reader
from fastweights.reader.log import Log

# Messages that have left the window are searched, which takes time and cannot be interrupted.
MAX_CHAT_CHARACTERS = 100_000
# How often an answer that nobody has seen is begun, if the folder keeps changing under it.
_ATTEMPTS = 3


class _Outdated(Exception):
    """The folder has lost a text that the answer may rest on."""


class FollowingReader:
    """Takes over a read-only `reader`. One thread may `chat` while another calls `check_fits`."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._folder = reader, reader._folder
        self._window = reader._answerer.model.context or 0
        self._tokenizer = copy.deepcopy(reader.tokenizer)  # One cannot serve two threads at once.
        # The log that the index was last made for, and the last one that still held all of those texts.
        self._prepared: Log | None = None
        self._checked: Log | None = None
        with suppress(_Outdated), self._at_newest_revision():
            pass  # So that no client waits for the index.

    def compile_kernels(self) -> None:
        """Runs a base that has a memory on a few tokens, so that no client waits for the compiler."""
        if self._reader._base.is_model_of(self._folder) and has_writes(self._reader._base.model):
            self._reader.generate("One, two, three", max_new_tokens=3, temperature=0)

    def check_fits(self, messages: Chat) -> None:
        """Refuses a chat that is plainly too long, without a wait for the model."""
        system = [message["content"] for message in messages[:-1] if message["role"] == "system"]
        asked, window = "".join([*system, messages[-1]["content"]]), self._window
        limit = max(MAX_CHAT_CHARACTERS, 16 * window)
        if not fits(asked, window, lambda text: len(self._tokenizer.encode(text, verbose=False))):
            fault = f"the question and any system message exceed the window of {window} tokens; shorten them"
        elif sum(len(message["content"]) for message in messages) > limit:
            fault = f"the chat has over {limit:,} characters; leave out its oldest messages"
        else:
            return
        raise ApiError(400, "context_length_exceeded", fault, "messages")

    def chat(self, messages: Chat, options: Json, on_text: Callable[[str], None], is_shown: bool) -> Answer:
        """`Reader.chat` at the newest revision. `is_shown` says that `on_text` cannot be taken back."""
        began = False

        def checked(text: str) -> None:
            nonlocal began
            self._check_held()
            began = True
            on_text(text)

        for _ in range(_ATTEMPTS):
            try:
                with self._at_newest_revision():
                    return self._reader.chat(messages, on_text=checked, **options)
            except _Outdated:
                if began and is_shown:
                    break
        raise ApiError(503, "memory_changed", "the memory lost a text during this answer; ask again")

    def close(self) -> None:
        self._reader.close()

    @contextmanager
    def _at_newest_revision(self) -> Iterator[None]:
        try:
            if (log := self._latest()) is not self._prepared:
                self._folder.log, self._prepared = log, None
                self._reader._answerer.close()  # Its passages are checked against the texts again.
                self._reader._answerer.prepare()
                self._prepared = log
            yield
        except (InputError, OSError) as error:
            if self._prepared is None or escaped(self._folder.path) in str(error):
                raise Unavailable(str(error)) from None  # The fault is the folder's, not the request's.
            raise
        finally:
            self._check_held()  # Also after an error, which may be about a file that a writer has deleted.

    def _check_held(self) -> None:
        """Raises unless the folder still holds every text that the reader has. It may hold more."""
        if (log := self._latest()) is not self._checked:
            if not set(self._folder.log.documents()) <= set(log.documents()):
                raise _Outdated
            self._checked = log

    def _latest(self) -> Log:
        try:
            log = self._folder.latest_log()
        except (InputError, OSError) as error:
            raise Unavailable(str(error)) from None
        if log.header != self._folder.log.header:
            raise Unavailable(f"{self._folder.path} now has another model or settings; restart the server")
        return log
