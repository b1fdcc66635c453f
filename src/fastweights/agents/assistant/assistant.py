"""`Assistant`: a tenant's memory in front of a language model."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from fastweights.agents.assistant.answering import NOTHING_RELEVANT, Turn, source_of
from fastweights.agents.assistant.options import Chat, ContextLength, Messages, Options, checked_messages
from fastweights.agents.assistant.recalling import now_of, search
from fastweights.agents.assistant.replies import Answer, ChatModel, Source
from fastweights.agents.assistant.served import ServedModel
from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.common.options import DtypeName
from fastweights.store import Tenant
from fastweights.store.inputs import check_name

_FILTERS = ("tier", "source", "since", "until", "session", "tags", "where", "as_of")
_UNKEPT = "(This answer was not kept.)"
_KEPT_MESSAGES = 400  # of each named chat


class Assistant:
    """Answers from a tenant's documents, notes and earlier chats, and names its sources.

    Args:
        memory: from `AgentMemory.tenant`.
        model: a Hugging Face name or folder, or a loaded causal model. With `base_url`, the name under which
            that server has it.
        base_url: of a server with OpenAI's chat API, such as "http://127.0.0.1:11434/v1".
        api_key: that server's. No key is taken from the environment.
        context: the most tokens in a prompt and its answer. By default, what the model or its server says.
        tokenizer, device, dtype: for a Hugging Face model, as in `Reader.open`.
        filters: of `Tenant.recall`, as in `{"tags": "public"}`. Only those items are quoted.

    Example:
        >>> with fw.AgentMemory("assistant.db") as store:
        ...     _ = store.tenant("ada").remember("Ysolde signs the contracts.", source="handbook")
        ...     assistant = fw.Assistant(store.tenant("ada"), "HuggingFaceTB/SmolLM2-135M-Instruct")
        ...     assistant.ask("Who signs?", min_score=0, max_new_tokens=8).sources[0].source
        'handbook'
    """

    def __init__(
        self,
        memory: Tenant,
        model: Any,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context: int | None = None,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        filters: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(memory, Tenant):
            raise TypeError(f'give a tenant, as from store.tenant("ada"), not a {type(memory).__name__}')
        for name in filters or ():
            check(_FILTERS, **{"a filter": name})
        self._memory, self._recall = memory, partial(memory.recall, **filters or {})
        self._chats: dict[str, Chat] = {}
        device, dtype = (str(each or "auto").removeprefix("torch.") for each in (device, dtype))
        check(ContextLength | None, context=context)
        check(DtypeName, dtype=dtype)
        if isinstance(model, ChatModel):
            self._model = model
        elif base_url is not None:
            if tokenizer is not None or (device, dtype) != ("auto", "auto"):
                raise InputError("a served model has its own tokenizer, device and dtype; leave them out")
            self._model = ServedModel(model, base_url, api_key, context)
        elif api_key is not None:
            raise InputError("an API key is for a served model; give its base URL too")
        elif not (find_spec("torch") and find_spec("transformers")):
            raise InputError("a Hugging Face model needs torch; install all of fastweights, or give base_url")
        else:
            from fastweights.agents.assistant.local import LocalModel

            self._model = LocalModel.load(model, tokenizer, device, dtype, context)

    def ask(self, question: str, **options: Any) -> Answer:
        """Answers from what bears on `question`, or says that nothing does. The memory does not change.

        Args:
            max_new_tokens: the most in the answer. Default 512. A model's thinking does not count.
            temperature, top_p, seed: by default 0, which takes the likeliest token; 1; and None.
            stop: a text, or several, before which the answer ends.
            presence_penalty, frequency_penalty: from −2 to 2. They are taken from the logit of a token that
                the answer has already, once and for each time.
            min_score: the relevance that a source needs, from 0 to 1. With 0, the model is always asked.
                Default 0.15, or 0.35 for a tiny model.
            budget: the most tokens of sources. By default, what suits the model's size and context.
            on_text: is called with each new piece of the answer's text. An exception from it ends the call.
        """
        messages = checked_messages([{"role": "user", "content": question}])
        return self._answer(messages, Options(**options), NOTHING_RELEVANT)

    def chat(self, messages: Messages, *, name: str | None = None, **options: Any) -> Answer:
        """Answers the last of `messages` as `ask` does, but the model is asked even if nothing is recalled.

        Args:
            messages: dicts of a "role" ("system", "user" or "assistant") and a "content", oldest first, or
                one str from the user.
            name: goes on with the chat of this name, so give only the new messages. This object keeps its
                latest turns, and the tenant remembers the user's, in the session "chat:NAME". The model's
                answers are never stored. Without a name, nothing is kept.
        """
        new, checked = checked_messages(messages), Options(**options)
        if name is None:
            return self._answer(new, checked)
        session = _session(name)
        if any(each["role"] == "assistant" for each in new):
            raise InputError(f"the chat {name!r} holds its earlier turns; give only the new messages")
        earlier = self._chats.get(name) or self._last_exchange(session)
        system = _said_by("system", new) or _said_by("system", earlier)
        turns = [each for each in (*earlier, *new) if each["role"] != "system"][-_KEPT_MESSAGES:]
        answer = self._answer(system + turns, checked)
        self._memory.remember_messages(_said_by("user", new), session=session)
        self._chats[name] = [*system, *turns, {"role": "assistant", "content": answer.text}]
        return answer

    def forget_chat(self, name: str) -> int:
        """Erases what the user said in the chat `name`, and returns how many texts went."""
        items = self._memory.items(session=_session(name))
        self._chats.pop(name, None)
        return self._memory.forget([item.id for item in items]) if items else 0

    def _last_exchange(self, session: str) -> Chat:
        """Of a chat that began elsewhere, for a follow-up. Many templates need the roles to take turns."""
        last = self._memory.items(session=session, source="user", newest_first=True, limit=1)
        if not last:
            return []
        return [{"role": "user", "content": str(last[0].text)}, {"role": "assistant", "content": _UNKEPT}]

    def _nearest(self, question: str) -> Source | None:
        """The best hit, whatever its score."""
        return next(map(source_of, search(self._recall, [], question, 0).hits), None)

    def _answer(self, messages: Chat, options: Options, otherwise: str | None = None) -> Answer:
        turn = Turn(self._model, messages, options, now_of(self._memory))
        return turn.answer(search(self._recall, turn.earlier, turn.question, turn.budget), otherwise)


def _session(name: str) -> str:
    check_name("the chat's name", name)
    check_name("the chat's session", session := f"chat:{name}")
    return session


def _said_by(role: str, messages: Chat) -> Chat:
    return [each for each in messages if each["role"] == role]
