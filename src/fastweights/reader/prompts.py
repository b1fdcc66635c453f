"""Turning a question, its passages and the chat so far into token ids, by the model's own chat template.

Only the template makes markup. Where a message or a passage spells a special token, that stays text.
"""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby

from jinja2 import TemplateError

from fastweights.common.errors import InputError, first_line
from fastweights.reader.chats import Message
from fastweights.reader.frozen_model import FrozenModel

_INSTRUCTION = "Answer in one short sentence."
# The answer is begun for the model. A small one then keeps to the text, and does not echo the question.
_LEAD_IN = "From the text, we know that"
_PLAIN_LABELS = {"system": "", "user": "Question: ", "assistant": "Answer: "}
# Some tokenizers do not call their markup special, such as Qwen's <tool_call>.
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]")


class Prompter:
    """Makes prompts for `base`. An answer to one ends at an end token, or at one of `stops`."""

    def __init__(self, base: FrozenModel) -> None:
        self._base, self._has_template = base, bool(base.tokenizer.chat_template)
        # A model that was not taught to chat would go on to write the next question.
        self.stops = () if self._has_template else ("\n",)
        added = base.tokenizer.added_tokens_decoder.values()
        markup = [
            each.content for each in added if each.special or _LOOKS_LIKE_MARKUP.fullmatch(each.content)
        ]
        self._markup = re.compile("|".join(map(re.escape, markup)) or "(?!)")

    def count(self, text: str) -> int:
        return len(self._base.ids(text))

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
