"""OpenAI's chat completions, as far as a reader can honour them.

A field that would change the answer is honoured or refused. So `ChatRequest` lists each one that it accepts,
some only with the value that asks for nothing. Tools may be offered, as a model is free to call none.
"""

import json
import secrets
import time
from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from fastweights.agents.assistant import Answer
from fastweights.agents.assistant.options import Options
from fastweights.agents.serve.errors import ApiError, Json

# The fields that are keywords of `Reader.chat` too.
_OPTIONS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop", "min_score")


class _Object(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, fields: Any) -> Any:
        """Null means the default. So does an empty list or object, such as `tools`, that is not ours."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and (name in cls.model_fields or value not in ([], {}))
        }


class _TextPart(_Object, extra="ignore"):
    type: Literal["text"]
    text: str


_AS_PARTS = BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)
_AS_LIST = BeforeValidator(lambda x: [x] * bool(x) if isinstance(x, str) else x)
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Message(_Object, extra="ignore"):
    """Its other fields, such as `name` and `tool_calls`, tell of the past and ask for nothing."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[_TextPart], _AS_PARTS] = []

    def for_reader(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _ResponseFormat(_Object):
    type: Literal["text"]


class ChatRequest(_Object):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=1000)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, le=2)  # OpenAI's limit
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    stop: Annotated[list[_Stop], _AS_LIST] = Field([], max_length=16)
    min_score: float | None = None  # This one is not OpenAI's.

    # What clients send when they want nothing of a feature.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    store: Literal[False] = False
    response_format: _ResponseFormat | None = None
    modalities: list[Literal["text"]] = []
    tools: list[Json] = []
    functions: list[Json] = []
    tool_choice: Literal["none", "auto"] = "none"
    function_call: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    reasoning_effort: Literal["none"] = "none"
    service_tier: Literal["auto", "default"] = "auto"

    # The caller's labels, which ask nothing of the answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Json = {}

    @field_validator(*_OPTIONS)
    @classmethod
    def _as_the_reader_checks(cls, value: Any, field: Any) -> Any:
        Options(**{field.field_name: value})
        return value

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body))
        except ValidationError as error:
            raise _refusal(error) from None
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not valid JSON in UTF-8 ({error})") from None

    def chat(self) -> list[dict[str, str]]:
        """A reader has no tools, so their calls and their output are left out."""
        chat = [message.for_reader() for message in self.messages]
        if chat[-1]["role"] in ("tool", "function"):  # The question that led to the call is still open.
            while len(chat) > 1 and chat[-1]["role"] != "user":
                chat.pop()
        spoken = [each for each in chat[:-1] if each["content"] and each["role"] not in ("tool", "function")]
        return [*spoken, chat[-1]]

    def options(self) -> Json:
        """The keywords for `Reader.chat`. What the client left out keeps the reader's default."""
        options = self.model_dump(include=set(_OPTIONS), exclude_unset=True)
        if len(counts := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            problem = "max_completion_tokens and max_tokens differ; give one"
            raise ApiError(400, "invalid_value", problem, "max_tokens")
        return options | {"max_new_tokens": counts.pop()} if counts else options


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in first["loc"])[1:]
    if first["type"] == "extra_forbidden":
        return ApiError(400, "unsupported_parameter", f"{param} is not supported; leave it out", param)
    if first["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing; give it", param)
    if first["type"] == "literal_error":
        given, expected = json.dumps(first["input"]), first["ctx"]["expected"]
        return ApiError(400, "unsupported_value", f"{param} is {given:.80}; give {expected}", param)
    reason = "Input should be a JSON object" if first["type"] == "model_type" else first["msg"]
    return ApiError(400, "invalid_value", f"{param or 'the body'}: {reason}", param or None)


class Completion:
    """The shapes of one answer, whole or in chunks."""

    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        shape = self._object("chat.completion", answer.finish_reason, message=message)
        return shape | {"usage": _usage(answer), "sources": list(map(asdict, answer.sources))}

    def chunk(self, finish_reason: str | None = None, **delta: str) -> Json:
        shape = self._object("chat.completion.chunk", finish_reason, delta=delta)
        return shape | {"usage": None} if self._include_usage else shape

    def last_chunks(self, answer: Answer) -> list[Json]:
        last = self.chunk(answer.finish_reason) | {"sources": list(map(asdict, answer.sources))}
        usage = self.chunk() | {"choices": [], "usage": _usage(answer)}
        return [last, usage] if self._include_usage else [last]

    def _object(self, kind: str, finish_reason: str | None, **content: Json) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"object": kind, "choices": [choice]}


def _usage(answer: Answer) -> Json:
    prompt, new = answer.prompt_tokens, answer.new_tokens
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
