"""A read-only reader that keeps up with its folder, while other commands read into it and forget.

A read-only `Reader` stays at the revision that it found. So before each answer, this one is given the latest
log. The log is also looked at before each piece of an answer is passed on:
once `forget` or a rollback has returned, nothing more comes from the revision that held the text.
"""

import copy
from collections.abc import Callable
from typing import Any

from fastweights.agents.serve.errors import ApiError
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped
from fastweights.data.passages import fits
from fastweights.layers.base import has_writes
from fastweights.reader import Answer, Reader
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import Log

Messages = list[dict[str, str]]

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
        # The log's `_stamp` when the folder was opened, and when it last held all of the reader's texts.
        self._opened_at: object = None
        self._checked_at: object = None
        self._catch_up()  # The log may have changed while the model was loaded.

    def compile_kernels(self) -> None:
        """Runs a base that has a memory on a few tokens, so that no client waits for the compiler."""
        if self._reader._base.is_model_of(self._folder) and has_writes(self._reader._base.model):
            self._reader.generate("One, two, three", max_new_tokens=3, temperature=0)

    def check_fits(self, messages: Messages) -> None:
        """Refuses a chat that is plainly too long, without a wait for the model."""
        system = [message["content"] for message in messages[:-1] if message["role"] == "system"]
        asked, window = "".join([*system, messages[-1]["content"]]), self._window
        if not fits(asked, window, lambda text: len(self._tokenizer.encode(text, verbose=False))):
            problem = (
                f"the question and any system message exceed the window of {window} tokens; shorten them"
            )
            raise ApiError(400, "context_length_exceeded", problem, "messages")
        limit = max(MAX_CHAT_CHARACTERS, 16 * window)
        if sum(len(message["content"]) for message in messages) > limit:
            problem = f"the chat has over {limit:,} characters; leave out its oldest messages"
            raise ApiError(400, "context_length_exceeded", problem, "messages")

    def chat(
        self, messages: Messages, options: dict[str, Any], on_text: Callable[[str], None], is_shown: bool
    ) -> Answer:
        """`Reader.chat` at the newest revision. `is_shown` says that `on_text` cannot be taken back."""
        began = False

        def checked(text: str) -> None:
            nonlocal began
            self._check_held()
            began = True
            on_text(text)

        for _ in range(_ATTEMPTS):
            self._catch_up()
            try:
                try:
                    return self._reader.chat(messages, on_text=checked, **options)
                except InputError as error:
                    if escaped(self._folder.path) in str(
                        error
                    ):  # The fault is the folder's, not the request's.
                        raise Unavailable(str(error)) from None
                    raise
                finally:
                    # Also after an error, which may be about a file that a writer has just deleted.
                    self._check_held()
            except _Outdated:
                if began and is_shown:
                    break
        raise ApiError(503, "memory_changed", "the memory lost a text during this answer; ask again")

    def close(self) -> None:
        self._reader.close()

    def _catch_up(self) -> None:
        if (stamp := self._stamp()) is not None and stamp == self._opened_at:
            return
        self._opened_at = None
        self._reader._answerer.close()  # Its passages are checked against the texts again.
        try:
            if (log := self._latest()).header != self._folder.log.header:
                raise InputError(
                    f"{self._folder.path} now has another model or other settings; restart the server"
                )
            self._folder.log = log
            self._reader._answerer.prepare()
            if not log.settings.passages:
                self._reader._state()
        except (InputError, OSError) as error:
            if self._stamp() != stamp:  # A writer dropped a file meanwhile.
                return self._catch_up()
            raise Unavailable(str(error)) from None
        self._opened_at = self._checked_at = stamp

    def _check_held(self) -> None:
        """Raises unless the folder still holds every text that the reader has. It may hold more."""
        if (stamp := self._stamp()) == self._checked_at:
            return
        try:
            held = self._latest().documents()
        except (InputError, OSError):
            raise _Outdated from None
        if not set(self._folder.log.documents()) <= set(held):
            raise _Outdated
        self._checked_at = stamp

    def _latest(self) -> Log:
        return MemoryFolder.open(self._folder.path, read_only=True).log

    def _stamp(self) -> object:
        """Changes with the log, which is replaced whole. None if there is no log."""
        try:
            status = self._folder.log_file.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
