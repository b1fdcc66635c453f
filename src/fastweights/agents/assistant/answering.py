"""From hits and a chat to an `Answer`: what the model is shown, and in which words.

The context goes first to the system message, the question and a quarter for the reply, then to the hits, and
then to the latest turns. A tiny model is misled by all that it does not need. So it gets few hits, no
preface, the first words of its answer, and the earlier turns only if the question follows up on them. A model
that was not taught to chat gets the same prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from fastweights.agents.assistant.options import Chat, Options
from fastweights.agents.assistant.recalling import (
    FUNCTION_WORDS,
    LEAST_RELEVANCE,
    Found,
    excerpts,
    most_pertinent,
    quoted,
    within,
)
from fastweights.agents.assistant.replies import Answer, ChatModel, Source
from fastweights.common.errors import InputError
from fastweights.data.passages import fits, sentences
from fastweights.store import Hit
from fastweights.store.texts.terms import term_set

NOTHING_RELEVANT = "I have read nothing that answers this."

_USUAL_CONTEXT = 4000  # Ollama does not tell its context, and silently cuts a prompt at 4,096 by default.
_ONE_PASSAGE = 800  # The best hit may take this many tokens, as a table that is cut loses its header.
_TINY = 3e8  # parameters
# It answers from any hit that it is shown. So a hit needs this relevance, and this share of the best one's.
_TINY_RELEVANCE, _TINY_SHARE = 0.35, 0.97
_TINY_INSTRUCTION = "Answer in one short sentence."
_INSTRUCTION = (
    "You answer from excerpts of the user's documents, notes and earlier chats. Be brief, and use the user's "
    "language. If the excerpts lack what is asked, say so."
)
# A tiny model then keeps to the text, and does not echo the question.
_LEAD_IN = "From the text, we know that"


def source_of(hit: Hit) -> Source:
    heading = hit.metadata.get("heading")
    titles, _, body = hit.text.partition("\n")
    is_titled = isinstance(heading, str) and (titles.endswith(heading) if heading else titles == hit.source)
    text = body if is_titled and body else hit.text
    return Source(hit.source, text, hit.relevance, heading if isinstance(heading, str) else "", id=hit.id)


def _suited_budget(context: int, parameters: float) -> int:
    """40% of the context, from 512 to 4,000 tokens. A small model gets 2 for each million parameters."""
    for_the_context = min(max(0.4 * context, 512), 4000)
    return int(min(for_the_context, max(parameters / 500_000, 270)))


class Turn:
    """The last of `messages`, as `model` is to answer it. Making one refuses a turn that cannot fit.

    Hits are dated in the zone of `now`, if that is given. `budget` is the most tokens that they may take.
    """

    def __init__(self, model: ChatModel, messages: Chat, options: Options, now: datetime | None) -> None:
        self._model, self._options, self._now = model, options, now
        self.earlier, self.question = messages[:-1], messages[-1]["content"]
        self._system = [each for each in self.earlier if each["role"] == "system"]
        parameters, context = model.parameters or math.inf, model.context or _USUAL_CONTEXT
        self._is_tiny = parameters < _TINY or not model.follows_instructions
        self._lead_in = _LEAD_IN if self._is_tiny else ""
        for_the_reply = min(options.max_new_tokens, context // 4) if self._is_tiny else context // 4
        self._room = context - for_the_reply
        self.budget = options.budget or _suited_budget(context, parameters)
        self._for_the_best = options.budget or max(self.budget, _ONE_PASSAGE)
        if model.context is None:
            return  # Only the server can tell what fits.
        if (free := self._room_for_hits()) < context // 16:
            asked = "the question and the system message leave" if self._system else "the question leaves"
            raise InputError(
                f"{asked} no room for a passage and an answer in the model's window of {context:,} tokens; "
                "shorten it"
            )
        self.budget, self._for_the_best = min(self.budget, free), min(self._for_the_best, free)

    def answer(self, found: Found, otherwise: str | None = None) -> Answer:
        """If no hit is relevant enough, the answer is `otherwise`, or without that the model's own."""
        found, options = self._relevant(found), self._options
        if otherwise and options.min_score != 0 and not found.hits:
            if options.on_text:
                options.on_text(otherwise)
            return Answer(otherwise, [])
        with (model := self._model).lock:
            shown = self._bare if self._is_tiny else partial(quoted, now=self._now)
            best = model.count(shown(found.hits[0])) if found.hits else 0
            budget = max(self.budget, min(best, self._for_the_best))
            hits = within(budget, found.hits, self.question, shown, model.count)
            *system, last = self._framed(hits) if hits else [*self._system, _user(self.question)]
            lead_in = self._lead_in if hits else ""
            room = self._room - model.size([*system, last]) - model.count(lead_in)
            if self._is_tiny:
                room = min(room, self.budget)
            recent = [] if self._is_tiny and hits and not found.follows_up else self._recent(room)
            answer = model.reply([*system, *recent, last], options, lead_in)
        return replace(answer, sources=list(map(source_of, hits)))

    def _room_for_hits(self) -> int:
        with (model := self._model).lock:
            texts = (self.question, *(each["content"] for each in self._system))
            if not all(fits(text, self._room, model.count) for text in texts):
                return 0  # A huge text is not even tokenized.
            return self._room - model.size(self._framed([])) - model.count(self._lead_in)

    def _relevant(self, found: Found) -> Found:
        if self._options.min_score is not None:
            return found.above(self._options.min_score)
        found = found.above(_TINY_RELEVANCE if self._is_tiny else LEAST_RELEVANCE)
        return found.above(_TINY_SHARE * found.hits[0].relevance) if self._is_tiny and found.hits else found

    def _framed(self, hits: Sequence[Hit]) -> Chat:
        if self._is_tiny:
            instruction, quotes = _TINY_INSTRUCTION, f"{''.join(map(self._bare, hits))}Question: "
        else:
            instruction, quotes = _INSTRUCTION, excerpts(hits, self._now)
        usual = [{"role": "system", "content": instruction}] if self._model.follows_instructions else []
        return [*(self._system or usual), _user(quotes + self.question)]

    def _bare(self, hit: Hit) -> str:
        """A hit for a tiny model. On one line, nothing in it can pass for the question.

        Such a model often answers from the wrong sentence. So the one with most of the question's
        words is shown again, which helps as much as cutting the others would, and loses nothing.
        """
        texts, parts = [hit.text], sentences(source_of(hit).text)
        if len(parts) > 1:
            texts.append(most_pertinent(parts, term_set(self.question) - FUNCTION_WORDS))
        return "".join(f"Text: {' '.join(text.split())}\n\n" for text in texts)

    def _recent(self, room: int) -> Chat:
        """The latest whole exchanges that fit `room` tokens."""
        model, recent, exchange = self._model, Chat(), Chat()
        # A template may add a system message of its own, which each exchange must not pay for again.
        least = model.size(after := [_user(".")])
        for message in reversed(self.earlier):
            if message["role"] != "system":
                exchange.insert(0, message)
            if message["role"] != "user":
                continue
            if not all(fits(each["content"], room, model.count) for each in exchange):
                break
            if (room := room - (model.size([*exchange, *after]) - least)) < 0:
                break
            recent, exchange = exchange + recent, []
        return recent


def _user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}
