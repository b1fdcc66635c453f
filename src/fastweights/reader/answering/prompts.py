"""Turning a question, its passages and the chat so far into token ids, by the model's own chat template.

The window goes first to the system message, the question and room for the answer, then to passages, and then
to the latest turns. Only the template makes markup.

Where a message or a passage spells a special token, that stays text.
"""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby

from jinja2 import TemplateError

from fastweights.common.errors import InputError, first_line
from fastweights.common.passages import fits, pieces
from fastweights.reader.answering.chats import Message
from fastweights.reader.answering.turns import topic_terms
from fastweights.reader.frozen_model import FrozenModel
from fastweights.store.text import term_set

_INSTRUCTION = "Answer in one short sentence."
# The answer is begun for the model. A small one then keeps to the text, and does not echo the question.
_LEAD_IN = "From the text, we know that"
_PLAIN_LABELS = {"system": "", "user": "Question: ", "assistant": "Answer: "}
# Some tokenizers do not call their markup special, such as Qwen's <tool_call>.
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]")


class Prompter:
    """Makes prompts for `base`. An answer to one ends at an end token, or at one of `stops`."""

    def __init__(self, base: FrozenModel, window: int) -> None:
        self._base, self._has_template = base, bool(base.tokenizer.chat_template)
        self._window = window
        # A model that was not taught to chat would go on to write the next question.
        self.stops = () if self._has_template else ("\n",)
        added = base.tokenizer.added_tokens_decoder.values()
        markup = [
            each.content for each in added if each.special or _LOOKS_LIKE_MARKUP.fullmatch(each.content)
        ]
        self._markup = re.compile("|".join(map(re.escape, markup)) or "(?!)")

    def count(self, text: str) -> int:
        return len(self._base.ids(text))

    def check_fits(self, system: list[Message], question: str, new_tokens: int, with_passage: bool) -> None:
        room = self._room(new_tokens) - (self._window // 16 if with_passage else 0)
        if self._fitting(room, system, question, ["."] if with_passage else []) is None:
            asked = "the question and the system message leave" if system else "the question leaves"
            needed = "a passage and an answer" if with_passage else "an answer"
            raise InputError(
                f"{asked} no room for {needed} in the window of {self._window} tokens; shorten it, or make "
                "a memory with a larger window"
            )

    def fill(
        self,
        system: list[Message],
        exchanges: Sequence[list[Message]],
        question: str,
        excerpts: Sequence[str],
        new_tokens: int,
    ) -> tuple[list[int], set[str]]:
        """The fullest prompt that fits, and which `excerpts` it has. It has at least part of the first."""
        room = self._room(new_tokens)
        shown = {excerpt: self._shortened(room, system, question, excerpt) for excerpt in excerpts[:1]}
        for excerpt in excerpts:
            if excerpt not in shown and self._fitting(room, system, question, [*shown.values(), excerpt]):
                shown[excerpt] = excerpt
        texts = list(shown.values())
        recent: list[Message] = []
        prompt = self.ids(system, question, texts)
        for exchange in reversed(exchanges):
            recent[:0] = exchange
            if (longer := self._fitting(room, system + recent, question, texts)) is None:
                break
            prompt = longer
        return prompt, set(shown)

    def ids(self, earlier: Sequence[Message], question: str, excerpts: Sequence[str] = ()) -> list[int]:
        """The prompt that asks `question` about `excerpts`, after the `earlier` messages."""
        texts = "".join(f"Text: {excerpt}\n\n" for excerpt in excerpts)
        if not self._has_template:
            turns = "".join(f"{_PLAIN_LABELS[each.role]}{each.content}\n" for each in earlier)
            plain = f"{turns}\n{texts}Question: {question}\nAnswer:{f' {_LEAD_IN}' if texts else ''}".lstrip(
                "\n"
            )
            return [self._base.start_token(), *self._base.ids(plain).tolist()]
        if not texts:
            return self._templated([*earlier, Message("user", question)])
        if not any(each.role == "system" for each in earlier):
            earlier = [Message("system", _INSTRUCTION), *earlier]
        asked = self._templated([*earlier, Message("user", f"{texts}Question: {question}")])
        return asked + self._base.ids(_LEAD_IN).tolist()

    def _room(self, new_tokens: int) -> int:
        """The most tokens in a prompt. The answer may take all that the prompt leaves."""
        return self._window - min(new_tokens, self._window // 4)

    def _fitting(
        self, room: int, earlier: list[Message], question: str, excerpts: list[str]
    ) -> list[int] | None:
        """The prompt, if it has at most `room` tokens. A huge one is not even made."""
        if not all(fits(text, room, self.count) for text in (question, *(each.content for each in earlier))):
            return None
        return ids if len(ids := self.ids(earlier, question, excerpts)) <= room else None

    def _shortened(self, room: int, system: list[Message], question: str, excerpt: str) -> str:
        """`excerpt` if it fits, and otherwise the part of it that has most of the question's words."""
        asked = topic_terms(question)
        while len(excerpt) > 1 and (excess := len(self.ids(system, question, [excerpt])) - room) > 0:
            parts = pieces(excerpt, self.count(excerpt) - excess, self.count)
            excerpt = max(parts, key=lambda part: len(asked & term_set(part)))
        return excerpt

    def _templated(self, messages: Sequence[Message]) -> list[int]:
        # Spelled markup goes through the template in hexadecimal, between marks that no text can guess.
        mark = secrets.token_hex(16)

        def hidden(content: str) -> str:
            return self._markup.sub(lambda found: mark + found[0].encode().hex() + mark, content)

        # Many templates insist that the roles alternate.
        turns = [
            {"role": role, "content": hidden("\n\n".join(each.content for each in run))}
            for role, run in groupby(messages, lambda each: each.role)
        ]
        try:
            rendered = self._base.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            if messages[0].role == "system":  # Some, such as Gemma 2's, have no such role.
                return self._templated([Message("user", messages[0].content), *messages[1:]])
            raise InputError(
                f"the model's chat template refuses these messages ({first_line(error)}); change them"
            ) from None
        ids: list[int] = []
        for number, part in enumerate(str(rendered).split(mark)):
            if number % 2:
                # A character at a time, as even plain text would be given an added token that is not special.
                ids += [id for each in bytes.fromhex(part).decode() for id in self._base.ids(each).tolist()]
            else:
                ids += self._base.marked_ids(part)
        return ids
