"""Answering a question from what a folder has read: `Reader.ask` and `Reader.chat` end here."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastweights.agents.assistant.answering import NOTHING_RELEVANT, Answer, Source, Turn, source_of
from fastweights.agents.assistant.options import Chat, Messages, Options, checked_messages
from fastweights.agents.assistant.recalling import Found, search
from fastweights.agents.assistant.replies import ChatModel
from fastweights.common.errors import InputError
from fastweights.reader.answering import chats
from fastweights.reader.answering.chats import FORGOTTEN, Message, SavedChat
from fastweights.reader.answering.index import ChatIndex, DocumentIndex, erase_from_index
from fastweights.reader.answering.turns import is_small_talk, is_statement, statements
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.log import LogEntry
from fastweights.store import Hit
from fastweights.store.embedding import EmbedderSource

NOTED = "Noted."
_options = partial(Options, max_new_tokens=128)


class Answerer:
    """Answers from one folder, with any `model`.

    Attributes:
        embedder: the one that the user named, if any.
        saves: whether it may write the index and chats. Commands set this for a read-only folder.
        progress: whether indexing shows a bar.
    """

    def __init__(self, folder: MemoryFolder, model: ChatModel, embedder: EmbedderSource | None) -> None:
        self.model, self.embedder, self.saves, self.progress = model, embedder, folder.writable, False
        self._folder, self._has_passages = folder, folder.log.settings.passages
        self._index, self._said = DocumentIndex(folder, embedder), ChatIndex()

    def ask(self, question: str, **options: Any) -> Answer:
        messages = checked_messages([{"role": "user", "content": question}])
        turn = Turn(self.model, messages, _options(**options), None)
        return self._answer(turn, self._search([], question, turn.budget), NOTHING_RELEVANT)

    def chat(self, messages: Messages, *, name: str | None = None, **options: Any) -> Answer:
        given: list[Any] = checked_messages(messages)
        new, checked = [Message(**each) for each in given], _options(**options)
        if name is None:
            return self._turn(new, checked)[0]
        chat = SavedChat(self._folder, name)
        if not self.saves:
            self._folder.check_writable()
        chat.check_writable()
        if any(message.role == "assistant" for message in new):
            raise InputError(f"the chat {name!r} holds its earlier turns; give only the new messages")
        earlier = chat.messages()
        answer, recalled = self._turn(chats.continued(earlier, new), checked)
        shown = [(source.revision, source.text) for source in answer.sources if source.revision]
        if not self._has_passages:  # The answer may be from any text.
            shown = [(read.revision, "") for read in self._folder.log.documents()]
        quotable = [(hit.metadata["revision"], hit.text) for hit in recalled if "revision" in hit.metadata]
        chat.append(chats.with_reads(earlier, new, answer.text, shown, quotable))
        return answer

    def prepare(self) -> None:
        """Loads the embedder and updates the index now, and not at the first question."""
        if self._updated():
            self._index.embedder()

    def close(self) -> None:
        self._index.close()
        self._said.close()
        self._said = ChatIndex()  # The next index may have another embedder, so no vector is kept.

    def _nearest(self, question: str) -> Source | None:
        """The best passage, whatever its score."""
        return next((self._source(source_of(hit), hit) for hit in self._search([], question, 0).hits), None)

    def _turn(self, messages: list[Message], options: Options) -> tuple[Answer, list[Hit]]:
        """The answer to the last of `messages`, and all that was recalled for it."""
        # An answer from a text that was rolled back stays in the file, but the model must not see it.
        gone = {read for each in messages for read in each.reads} - {read.revision for read in self._reads()}
        *earlier, last = chats.blanked(messages[:-1], gone) + messages[-1:]
        turn = Turn(self.model, _for_the_model([*earlier, last]), options, None)
        if is_small_talk(last.content):
            return turn.answer(Found([])), []
        states = is_statement(last.content)
        said = (statements(each.content) for each in (*earlier, last) if each.role == "user" and not states)
        found = self._search(turn.earlier, last.content, turn.budget, *filter(None, said))
        return self._answer(turn, found, NOTED if states else NOTHING_RELEVANT), found.hits

    def _search(self, earlier: Chat, question: str, budget: int, *said: str) -> Found:
        """In the folder's texts, and in what the user has `said`."""
        indexes: list[DocumentIndex | ChatIndex] = [self._index] * self._updated()
        if said:
            self._said.update(said, self._index.embedder())
            indexes.append(self._said)

        def recall(query: str, k: int, **options: Any) -> list[Hit]:
            hits = (hit for index in indexes for hit in index.recall(query, k, **options))
            return sorted(hits, key=lambda hit: -hit.score)

        return search(recall, earlier, question, budget)

    def _answer(self, turn: Turn, found: Found, otherwise: str) -> Answer:
        answer = turn.answer(found, otherwise if self._has_passages else None)
        hits = {hit.id: hit for hit in found.hits}
        return replace(answer, sources=[self._source(each, hits[str(each.id)]) for each in answer.sources])

    def _source(self, source: Source, hit: Hit) -> Source:
        """Under the name that its text was read with. An index's ids mean nothing to a caller."""
        revision = hit.metadata.get("revision")
        name = self._folder.log.revisions()[revision].source if revision else "chat"
        return replace(source, source=name, revision=revision, id=None)

    def _reads(self) -> list[LogEntry]:
        """The current revision's. A read-only reader leaves out what a writer has forgotten since."""
        forgotten = set() if self._folder.writable else self._folder.forgotten_reads()
        return [read for read in self._folder.log.documents() if read.revision not in forgotten]

    def _updated(self) -> bool:
        """Makes the index follow the folder, and returns whether there is a text to search."""
        if reads := self._reads() if self._has_passages else []:
            self._index.update(reads, save=self.saves, progress=self.progress)
        return bool(reads)


def erase_forgotten(folder: MemoryFolder) -> None:
    """Takes the texts that have left the folder out of its index and chats. It needs no model."""
    with folder.changing_extras() as forgotten:
        erase_from_index(folder, forgotten)
        chats.erase_from_chats(folder, forgotten)


def _for_the_model(messages: list[Message]) -> Chat:
    """`messages` less the exchanges that were declined or forgotten, as the model would imitate those."""
    exchanges: list[list[Message]] = [[]]
    for message in messages[:-1]:
        if message.role == "user":
            exchanges.append([])
        if message.role != "system":
            exchanges[-1].append(message)
    real = (x for x in exchanges if not any(each.content in (FORGOTTEN, NOTHING_RELEVANT) for each in x))
    system = [each for each in messages if each.role == "system"]
    kept = [*system, *(each for exchange in real for each in exchange), messages[-1]]
    return [{"role": each.role, "content": each.content} for each in kept]
