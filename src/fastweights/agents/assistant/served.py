"""A model behind OpenAI's chat API, as Ollama, llama.cpp and vLLM serve one.

Servers count thinking among a reply's tokens, and none says beforehand whether its model thinks. So a reply
is first asked for with the answer's tokens alone. At the first sign of thinking it is asked for again with
more, and so is every later one. Thinking whose tag the template opened looks like an answer until it ends. So
if a reply is cut short, or a stop might cut it, one short trial question shows whether the model does that.
"""

import json
import re
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

import httpx2

from fastweights.agents.assistant.endpoint import KEY_VARIABLE, Endpoint, Part, is_stream
from fastweights.agents.assistant.options import Chat, Options
from fastweights.agents.assistant.recalling import inert
from fastweights.agents.assistant.replies import (
    THINKING_END,
    THINKING_TAGS,
    THINKING_TOKENS,
    Answer,
    AnswerText,
    ChatModel,
)
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import printable
from fastweights.store.texts.passages import estimate_tokens

Json = dict[str, Any]

_MARKUP_TOKENS = 8  # for each message
_TRIAL, _TRIAL_TOKENS = [{"role": "user", "content": "What is 1 + 1? Reply with the number alone."}], 500
# Under these names, servers list a model's context. llama.cpp has its own in "meta".
_CONTEXT_FIELDS = ("max_model_len", "n_ctx", "context_length", "context_window", "max_context_length")
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z\d])")
_TOO_LONG = re.compile(r"context[ _-]?(length|size|window)|too (long|many tokens)|max.model.len|n_ctx", re.I)
_CHECK_URL = "check the base URL, which mostly ends in /v1"


class ServedModel(ChatModel):
    """The model `name` at `base_url`. Nothing is sent before it is used."""

    def __init__(self, name: str, base_url: str, api_key: str | None, context: int | None) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError("a served model needs the name that its server knows it by; give that")
        self._name, self._given_context, self._endpoint = name, context, Endpoint(base_url, api_key)
        self._server = f"the server at {self._endpoint.address}"
        self._client = httpx2.Client(**self._endpoint.client_options())
        weakref.finalize(self, self._client.close)
        # What its replies have shown: that it thinks, and that its template opens the tag of thinking.
        self._thinks = self._opened = self._was_tried = False
        self._refused = set[str]()  # The fields of a request that the server does not know.

    @cached_property
    def context(self) -> int | None:  # type: ignore[override]
        return self._given_context or next(filter(None, map(self._listed, _CONTEXT_FIELDS)), None)

    @cached_property
    def parameters(self) -> float | None:  # type: ignore[override]
        """As it is listed, or else as a name such as smollm2:135m or Qwen3-1.7B has it."""
        named = _SIZE_IN_NAME.findall(self._name.lower())
        size = max((float(number) * {"m": 1e6, "b": 1e9}[unit] for number, unit in named), default=0)
        return self._listed("n_params") or (size if size > 2e7 else None)  # "1M" in a name is a context.

    def count(self, text: str) -> int:
        return estimate_tokens(inert(text))

    def size(self, messages: Chat) -> int:
        return sum(self.count(each["content"]) + _MARKUP_TOKENS for each in messages)

    def reply(self, messages: Chat, options: Options, lead_in: str = "") -> Answer:
        if options.stops:
            self._try()
        had_room, made = self._thinks, self._attempt(messages, options)
        if made.finish_reason == "length" and not had_room:
            self._thinks |= not made.text  # Some servers hide the thinking.
            self._try()
            if self._opened or not made.text:
                made = self._attempt(messages, options)
        if made.finish_reason == "length" and not made.text:
            raise InputError(
                f"{self._name} was still thinking after {made.new_tokens:,} tokens, and gave no answer; "
                "raise max_new_tokens (--tokens), or its server's context"
            )
        return made

    def _try(self) -> None:
        """Asks the trial question, at most once."""
        if not (self._thinks or self._was_tried):
            self._attempt(_TRIAL, Options(max_new_tokens=_TRIAL_TOKENS))
        self._was_tried = True

    def _attempt(self, messages: Chat, options: Options) -> Answer:
        """One request. It notes what the reply shows of the model's thinking."""
        size, has_room = self.size(messages), self._thinks
        most = options.max_new_tokens + (THINKING_TOKENS if has_room else 0)
        most = max(1, min(most, self.context - size)) if self.context else most
        # A closing tag alone shows that the template opened it, unless the model was asked about the tag.
        may_be_opened = not (has_room or any(THINKING_END.search(each["content"]) for each in messages))
        text, output, usage = AnswerText(options, opened=self._opened), "", Json()
        is_cut = is_whole = False
        chunks = answered = 0  # In all, and of the answer. A chunk is about a token.
        with closing(self._parts(messages, options, most)) as parts:
            for part in parts:
                output, usage = output + part.text, part.usage or usage
                chunks += bool(part.text or part.thinks)
                is_cut, is_whole = is_cut or part.finish_reason == "length", is_whole or part.is_last
                if has_room and part.text and answered >= options.max_new_tokens:
                    is_cut = True  # The server would let the answer use the room for thinking too.
                    break
                is_tagged = output.lstrip().startswith(tuple(THINKING_TAGS))
                if may_be_opened and not (is_tagged or self._opened) and (end := THINKING_END.search(output)):
                    if text.sent and options.on_text:  # What was shown is thinking, so it is set apart.
                        options.on_text(output[: end.end()].lstrip()[len(text.sent) :] + "\n\n")
                    self._opened, text = True, AnswerText(options, opened=True)
                self._thinks |= part.thinks or is_tagged or self._opened
                if self._thinks and not (has_room or self._opened or text.sent) and (is_cut or not is_whole):
                    return Answer("", [], "length", size, chunks)  # `reply` asks again, with room to think.
                text.update(output)
                answered += bool(part.text and text.sent)
                if text.stopped:
                    break
        if not (is_whole or is_cut or text.stopped):
            fault = "broke off its answer; see its log" if chunks else f"sent no answer; {_CHECK_URL}"
            raise Unavailable(f"{self._server} {fault}")
        if self._opened and text.thinks and not is_cut:  # This time it did not think.
            (text := AnswerText(options)).update(output)
        return Answer(
            text.finished(),
            [],
            "length" if (is_cut and not text.stopped) or text.thinks else "stop",
            usage.get("prompt_tokens") or size,
            usage.get("completion_tokens") or chunks,
        )

    def _parts(self, messages: Chat, options: Options, most: int) -> Generator[Part]:
        """The reply, as it comes. Stops are not sent, as they would end the thinking too."""
        body: Json = {"model": self._name, "stream": True}
        body["messages"] = [each | {"content": inert(each["content"])} for each in messages]
        body["max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"] = int(most)
        # Some servers refuse these, and the caller has not asked for them.
        optional = {"stream_options": {"include_usage": True}, "temperature": 0}
        body |= {name: value for name, value in optional.items() if name not in self._refused}
        for name in ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"):
            if (value := getattr(options, name)) != getattr(Options, name):
                body[name] = int(value) if name == "seed" else float(value)
        with self._call("chat/completions", json.dumps(body).encode()) as response:
            if response.status_code == 200:
                for part in _parts_of(response):
                    if part.error:
                        raise self._refusal(500, part.error)
                    yield part
                return
            said = response.read().decode(errors="replace")
        named = {name for name in ("max_tokens", *optional) if name in said} - self._refused
        if response.status_code not in (400, 422) or not named or _TOO_LONG.search(said):
            raise self._refusal(response.status_code, said)
        self._refused |= named
        yield from self._parts(messages, options, most)

    @contextmanager
    def _call(self, route: str, body: bytes | None = None) -> Iterator[httpx2.Response]:
        try:
            with closing(self._client.send(self._endpoint.request(route, body), stream=True)) as response:
                yield response
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"the connection to {self._server} failed ({self._endpoint.cause(error)}); "
                "check that it is running, and the base URL"
            ) from None

    @cached_property
    def _cards(self) -> dict[str, Json]:
        """What the server lists of each model. Not every server has a list."""
        with self._call("models") as response, suppress(ValueError, TypeError, KeyError):
            listed = json.loads(response.read())["data"]
            return {str(card["id"]): card | dict(card.get("meta") or {}) for card in listed}
        return {}

    def _listed(self, field: str) -> int | None:
        cards = self._cards  # A server of one model, such as llama.cpp, takes any name for it.
        card = cards.get(self._name) or (next(iter(cards.values())) if len(cards) == 1 else {})
        return value if type(value := card.get(field)) is int and value > 0 else None

    def _refusal(self, status: int, error: Any) -> Exception:
        """`Unavailable` is for what may pass, and `InputError` for what the caller must change."""
        with suppress(ValueError, TypeError):
            error = json.loads(error)
        for field in ("error", "detail", "message"):
            error = error.get(field) or error if isinstance(error, dict) else error
        said = self._endpoint.masked(str(error or status).encode(errors="replace")).decode()
        said, server = printable(" ".join(said.split())[:300]), self._server
        if status in (401, 403):
            fault = "refused the API key" if self._endpoint.key else "needs an API key"
            return InputError(f"{server} {fault} ({said}); give api_key, or for a command set {KEY_VARIABLE}")
        if status == 413 or (status != 429 and _TOO_LONG.search(said)):
            return InputError(
                f"the prompt is too long for the context of {self._name} ({said}); give its length as "
                "context= (--context), or shorten the question"
            )
        names_model = "model" in said.lower() or self._name in said
        if status in (400, 404) and names_model and self._name not in self._cards:
            names = printable(", ".join(list(self._cards)[:20]))
            remedy = f"it has {names}" if names else "check the name"
            return InputError(f"{server} has no model {self._name!r} ({said}); {remedy}")
        if status < 400 or status in (404, 405):
            return InputError(f"{server} has no chat API there (status {status}); {_CHECK_URL}")
        if status < 500 and status not in (408, 429):
            return InputError(f"{server} refused the request ({said}); change what it names")
        return Unavailable(f"{server} is busy or failed ({said}); try again, or see its log")


def _parts_of(response: httpx2.Response) -> Iterator[Part]:
    if not is_stream(response):
        return iter([Part.of(response.read())])
    response.headers["content-type"] = "text/event-stream"  # `EventSource` takes no other.
    return (Part.of(event.data.encode()) for event in httpx2.EventSource(response))
