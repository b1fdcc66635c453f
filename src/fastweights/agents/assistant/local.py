"""A Hugging Face model, run in this process.

Only its chat template makes markup. Where a message spells a special token, that stays text.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import fields
from itertools import groupby
from os import PathLike, fspath
from threading import RLock
from typing import Any, Self

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.agents.assistant.options import Chat, Options
from fastweights.agents.assistant.replies import THINKING_TAGS, THINKING_TOKENS, Answer, AnswerText, ChatModel
from fastweights.common.errors import InputError, first_line
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.pretrained.adapter.model import load_with_any_memory
from fastweights.pretrained.anatomy import position_limit, sliding_window, weight_sharing_copy
from fastweights.pretrained.context import WindowEngine
from fastweights.pretrained.loading import encode, end_tokens, start_token, tokenizer_for
from fastweights.pretrained.sampling import Sampling, sample

# From new ids `[time]` and the last call's cache, to the next logits `[vocabulary]` and cache.
Predict = Callable[[Tensor, Any], tuple[Tensor, Any]]

_UNLIMITED = 2048  # The context of a model that has no limit, such as Titans.
# Some tokenizers do not call their markup special, such as Qwen's <tool_call>.
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]")


class LocalModel(ChatModel):
    """`predict` takes the place of the model's own forward pass."""

    context: int

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        context: int | None = None,
        predict: Predict | None = None,
    ) -> None:
        limit = position_limit(model)
        if context and limit and context > limit:
            raise InputError(f"the model has only {limit:,} positions; lower the context")
        self.context = context or sliding_window(model) or limit or _UNLIMITED
        self._tokenizer, self.parameters = tokenizer, model.num_parameters()
        self._engine, self._ends = WindowEngine(model), end_tokens(tokenizer, model)
        self.predict, self.lock = predict or self._forward, RLock()
        self.follows_instructions = bool(tokenizer.chat_template)
        added, tags = tokenizer.added_tokens_decoder, {*THINKING_TAGS, *THINKING_TAGS.values()}
        self._unspoken = {id for id, each in added.items() if each.special and each.content not in tags}
        markup = [x.content for x in added.values() if x.special or _LOOKS_LIKE_MARKUP.fullmatch(x.content)]
        self._markup = re.compile("|".join(map(re.escape, markup)) or "(?!)")

    @classmethod
    def load(
        cls,
        source: Any,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str = "auto",
        dtype: str = "auto",
        context: int | None = None,
        code: UserCode = NO_CODE,
    ) -> Self:
        """From a name, a folder or a loaded model."""
        if isinstance(source, str | PathLike):
            model, tokenizer = load_with_any_memory(fspath(source), tokenizer, device, dtype, code)
        else:
            model = source.get_base_model() if hasattr(source, "get_base_model") else source  # peft's
            if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
                raise TypeError(f"give a causal model, its name or its folder, not a {type(source).__name__}")
            if (device, dtype) != ("auto", "auto"):
                raise InputError("a loaded model has its own device and dtype; set them when you load it")
            tokenizer = tokenizer_for(model, tokenizer)
        # The caller's model stays in the mode that it is in.
        return cls(weight_sharing_copy(model, False) if model.training else model, tokenizer, context)

    def count(self, text: str) -> int:
        mark = secrets.token_hex(16)
        return len(self._ids(*self._hidden(text, mark).split(mark)))

    def size(self, messages: Chat) -> int:
        return len(self._prompt(messages)[0])

    def reply(self, messages: Chat, options: Options, lead_in: str = "") -> Answer:
        prompt, opened = self._prompt(messages)
        if is_led := bool(lead_in) and not opened:
            prompt += encode(self._tokenizer, lead_in if self.follows_instructions else f" {lead_in}")
        # A model that was not taught to chat would go on to write the next question.
        stops = [] if self.follows_instructions else ["\n"]
        text = AnswerText(options, stops, opened, capital=is_led)
        has_ended, count = self._generate(prompt, text, options)
        return Answer(text.finished(), [], "stop" if has_ended else "length", len(prompt), count)

    def _generate(self, prompt: list[int], text: AnswerText, options: Options) -> tuple[bool, int]:
        """Samples into `text`. Returns whether the answer came to its end, and how many tokens were made."""
        sampling = Sampling(**{each.name: getattr(options, each.name) for each in fields(Sampling)})
        room, cache = self.context - len(prompt), None
        closing = self._ids("\n</think>\n\n")
        most_thought = min(THINKING_TOKENS, room - min(options.max_new_tokens, room // 2) - len(closing))

        def read(ids: Tensor) -> Tensor:
            nonlocal cache
            logits, cache = self.predict(ids, cache)
            return logits

        tokens, made = sample(read, torch.tensor(prompt), sampling), list[int]()
        thought = 0  # How many of `made` are thinking.
        while len(made) < room and (len(made) - thought < options.max_new_tokens or text.may_think):
            token, was_thinking = next(tokens), text.thinks
            if token in self._ends and not was_thinking:
                return True, len(made)
            unread = [] if token in self._ends else [token]
            made += unread
            text.update(self._decoded(made))
            is_thought = was_thinking or text.thinks
            if text.thinks and (token in self._ends or len(made) >= most_thought):
                # The thinking is ended for the model, so that there is an answer.
                made += closing
                tokens = sample(read, torch.tensor(unread + closing), sampling)
                text.update(self._decoded(made))
            if is_thought:
                thought = len(made)
            if text.stopped:
                return True, len(made)
        return False, len(made)

    @torch.no_grad()
    def _forward(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        logits, cache = self._engine.read(ids[None], 1, cache)
        return logits[0, 0], cache

    def _decoded(self, ids: list[int]) -> str:
        spoken = [id for id in ids if id not in self._unspoken]
        return str(self._tokenizer.decode(spoken, clean_up_tokenization_spaces=False))

    def _prompt(self, messages: Chat) -> tuple[list[int], bool]:
        """Its ids, and whether it opens a tag of thinking."""
        mark = secrets.token_hex(16)  # No text can guess it.
        # Many templates insist that the roles alternate.
        turns = [
            {"role": role, "content": self._hidden("\n\n".join(each["content"] for each in run), mark)}
            for role, run in groupby(messages, lambda each: each["role"])
        ]
        if not self._tokenizer.chat_template:
            plain = "\n".join([*map(_labelled, turns), "Answer:"])
            return [start_token(self._tokenizer), *self._ids(*plain.split(mark))], False
        try:
            rendered = str(
                self._tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
                )
            )
        except TemplateError as error:
            if messages[0]["role"] == "system":  # Some, such as Gemma 2's, have no such role.
                return self._prompt([messages[0] | {"role": "user"}, *messages[1:]])
            raise InputError(
                f"the model's chat template refuses these messages ({first_line(error)}); change them"
            ) from None
        return self._ids(*rendered.split(mark)), rendered.rstrip().endswith(tuple(THINKING_TAGS))

    def _hidden(self, text: str, mark: str) -> str:
        """Hides each special token in `text` from the template, as hexadecimal between two `mark`s."""
        return self._markup.sub(lambda found: mark + found[0].encode().hex() + mark, text)

    def _ids(self, *parts: str) -> list[int]:
        """`parts` alternate: a text whose markup is real, and then one that `_hidden` made hexadecimal."""
        ids: list[int] = []
        for number, part in enumerate(parts):
            if number % 2:
                # A character at a time, as even plain text would be given an added token that is not special.
                ids += [id for each in bytes.fromhex(part).decode() for id in encode(self._tokenizer, each)]
            else:
                ids += self._tokenizer.encode(
                    part, add_special_tokens=False, split_special_tokens=False, verbose=False
                )
        return ids


def _labelled(turn: dict[str, str]) -> str:
    """For a model without a chat template. A turn with quotations has its own labels already."""
    labels = {"system": "", "user": "Question: ", "assistant": "Answer: "}
    return turn["content"] if "\n\nQuestion: " in turn["content"] else labels[turn["role"]] + turn["content"]
