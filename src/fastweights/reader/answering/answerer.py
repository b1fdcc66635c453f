"""Answering a question from what a folder has read: `Reader.ask` and `Reader.chat` end here."""

from contextlib import closing
from dataclasses import dataclass

from fastweights.common.errors import InputError
from fastweights.reader.answering.chats import (
    FORGOTTEN,
    Message,
    SavedChat,
    blanked,
    continued,
    erase_from_chats,
    with_reads,
)
from fastweights.reader.answering.derived import changing, forgotten_reads
from fastweights.reader.answering.evidence import (
    Candidate,
    ChatIndex,
    DocumentIndex,
    Evidence,
    erase_from_index,
    judge,
)
from fastweights.reader.answering.prompts import Prompter
from fastweights.reader.answering.replies import FinishReason, Options, reply
from fastweights.reader.answering.turns import (
    Query,
    asked_in,
    is_small_talk,
    is_statement,
    query_for,
    statements,
    topic_terms,
)
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.learning import ModelWithMemory
from fastweights.reader.log import LogEntry
from fastweights.reader.memory import Tensors
from fastweights.store.embedding import EmbedderSource
from fastweights.store.text import term_set

NOTHING_RELEVANT = "I have read nothing that answers this."
NOTED = "Noted."

_PASSAGE_TOKENS = 224
# A passage joins the best one if its relevance is this close. More would only distract a small model.
_CLOSE = 0.05


@dataclass(frozen=True)
class Source:
    """A passage that an `Answer` was made from.

    Attributes:
        source: the name that its text was read under, or "chat" for something that the user said.
        text: the passage, as it is in that text.
        score: its relevance to the question, from 0 to 1.
        heading: the Markdown headings above it, the nearest first.
        revision: the one that reading its text made. It is None for "chat".
    """

    source: str | None
    text: str
    score: float
    heading: str = ""
    revision: int | None = None


@dataclass(frozen=True)
class Answer:
    """What `Reader.ask` and `Reader.chat` return.

    Attributes:
        sources: the passages that the model was shown, best first.
        finish_reason: "length" if `max_new_tokens` or the window cut it short, and otherwise "stop".
        prompt_tokens, new_tokens: how many the model read and made. Both are 0 if it was not asked.

    Example:
        >>> with fw.Reader.open("answers") as reader:
        ...     answer = reader.ask("Who won?")
        >>> answer.text, answer.sources
        ('I have read nothing that answers this.', [])
    """

    text: str
    sources: list[Source]
    finish_reason: FinishReason = "stop"
    prompt_tokens: int = 0
    new_tokens: int = 0


class Answerer:
    """Answers for one reader.

    Attributes:
        embedder: the one that the user named, if any.
        saves: whether it may write the index and chats. Commands set this for a read-only reader.
        progress: whether indexing shows a bar.
    """

    def __init__(self, folder: MemoryFolder, model: ModelWithMemory, embedder: EmbedderSource | None) -> None:
        self.embedder, self.saves, self.progress = embedder, folder.writable, False
        self._folder, self._model, self._has_passages = folder, model, model.settings.passages
        self._prompter = Prompter(model.base, model.settings.window)
        self._size = min(_PASSAGE_TOKENS, model.settings.window // 2)
        self._index = DocumentIndex(folder, self._size, self._prompter.count, embedder)
        self._said = ChatIndex(self._size, self._prompter.count)  # for the named chat that spoke last

    def ask(self, question: str, learned: Tensors, options: Options) -> Answer:
        self._prompter.check_fits([], question, options.max_new_tokens, self._has_passages)
        evidence = self.evidence(question, options)
        if self._declines(evidence, options):
            return _fixed(NOTHING_RELEVANT, options)
        return self.generated([], question, evidence, learned, options)

    def chat(self, messages: list[Message], name: str | None, learned: Tensors, options: Options) -> Answer:
        if name is None:
            with closing(ChatIndex(self._size, self._prompter.count)) as said:
                return self._turn(messages, said, learned, options)[0]
        chat = SavedChat(self._folder, name)
        if not self.saves:
            self._folder.check_writable()
        chat.check_writable()
        if any(message.role == "assistant" for message in messages):
            raise InputError(f"the chat {name!r} holds its earlier turns; give only the new messages")
        earlier = chat.messages()
        answer, recalled = self._turn(continued(earlier, messages), self._said, learned, options)
        shown = [(source.revision, source.text) for source in answer.sources if source.revision]
        if not self._has_passages:
            shown = [(read.revision, "") for read in self._folder.documents()]  # It may be from any of them.
        quotable = [(each.read.revision, each.passage.text) for each in recalled if each.read]
        chat.append(with_reads(earlier, messages, answer.text, shown, quotable))
        return answer

    def evidence(self, question: str, options: Options) -> list[Evidence]:
        """The folder's passages that are relevant enough, best first."""
        query = Query(question)
        return self._relevant(query, self._candidates(query, self._reads()), options)

    def nearest(self, question: str) -> Source | None:
        """The most relevant passage, whatever its score. It is None if the folder has none."""
        return next(map(_source, self.evidence(question, Options(min_score=0))), None)

    def generated(
        self,
        earlier: list[Message],
        question: str,
        evidence: list[Evidence],
        learned: Tensors,
        options: Options,
    ) -> Answer:
        """The model's answer, when it is shown `evidence` and the `earlier` messages."""
        # The model would imitate an exchange that has no real answer.
        exchanges = [
            exchange
            for exchange in _exchanges(earlier)
            if not any(message.content in (FORGOTTEN, NOTHING_RELEVANT) for message in exchange)
        ]
        excerpts = [each.excerpt() for each in evidence]
        prompt, shown = self._prompter.fill(
            _system(earlier), exchanges, question, excerpts, options.max_new_tokens
        )
        made = reply(self._model, learned, prompt, options, self._prompter.stops, capital=bool(shown))
        sources = [
            _source(each) for each, excerpt in zip(evidence, excerpts, strict=True) if excerpt in shown
        ]
        return Answer(made.text, sources, made.finish_reason, len(prompt), made.new_tokens)

    def prepare(self) -> None:
        """Loads the embedder and updates the index now, and not at the first question."""
        if self._has_passages and (reads := self._reads()):
            self._index.update(reads, save=self.saves, progress=self.progress)
            self._index.embedder()

    def close(self) -> None:
        self._index.close()
        self._said.close()

    def _turn(
        self, messages: list[Message], said: ChatIndex, learned: Tensors, options: Options
    ) -> tuple[Answer, list[Candidate]]:
        """The answer to the last of `messages`, and the folder's passages that were considered."""
        reads, turn = self._reads(), messages[-1].content
        # An answer from a text that was rolled back stays in the file, and must not be seen.
        gone = {read for message in messages for read in message.reads} - {read.revision for read in reads}
        earlier = blanked(messages[:-1], gone)
        self._prompter.check_fits(_system(earlier), turn, options.max_new_tokens, self._has_passages)
        if is_small_talk(turn):
            return self.generated(earlier, turn, [], learned, options), []

        pairs = [(asked.content, _own_words(answers)) for asked, *answers in _exchanges(earlier)]
        query, states = query_for(turn, pairs), is_statement(turn)
        candidates = self._candidates(query, reads)
        evidence = self._relevant(query, candidates, options)
        told = [text for text in map(statements, (*(asked for asked, _ in pairs), turn)) if text]
        if query.follows_up:
            # The statement that gave the subject would always match, so it must have more than that.
            told = [text for text in told if topic_terms(asked_in(turn)) & term_set(text)]
        if told and not states:
            # These compete only with each other, or "I have a question on refunds" would hide the answer.
            evidence += self._relevant(
                query, said.candidates(query.text, told, self._index.embedder()), options
            )
            evidence.sort(key=lambda each: -each.relevance)
        if self._declines(evidence, options):
            return _fixed(NOTED if states else NOTHING_RELEVANT, options), candidates
        if evidence and not query.follows_up:
            earlier = _system(earlier)  # A small model mixes earlier turns up with the passage.
        return self.generated(earlier, turn, evidence, learned, options), candidates

    def _declines(self, evidence: list[Evidence], options: Options) -> bool:
        return not evidence and self._has_passages and options.min_score > 0

    def _reads(self) -> list[LogEntry]:
        """The current revision's. A read-only reader leaves out what a writer has forgotten since."""
        forgotten = set() if self._folder.writable else forgotten_reads(self._folder)
        return [read for read in self._folder.documents() if read.revision not in forgotten]

    def _candidates(self, query: Query, reads: list[LogEntry]) -> list[Candidate]:
        if not (self._has_passages and reads):
            return []
        self._index.update(reads, save=self.saves, progress=self.progress)
        return self._index.candidates(query.text, reads)

    def _relevant(self, query: Query, candidates: list[Candidate], options: Options) -> list[Evidence]:
        candidates = [each for each in candidates if query.needed <= term_set(each.passage.headed())]
        if not candidates:
            return []
        judged = judge(query.text, candidates, self._index.embedder())
        floor = max(options.min_score, judged[0].relevance - _CLOSE)
        return [each for each in judged if each.relevance >= floor]


def erase_forgotten(folder: MemoryFolder) -> None:
    """Takes the texts that have left the folder out of its index and chats. It needs no model."""
    with changing(folder) as forgotten:
        erase_from_index(folder, forgotten)
        erase_from_chats(folder, forgotten)


def _fixed(text: str, options: Options) -> Answer:
    if options.on_text:
        options.on_text(text)
    return Answer(text, [])


def _source(evidence: Evidence) -> Source:
    passage, read = evidence.candidate.passage, evidence.candidate.read
    if read is None:
        return Source("chat", passage.text, evidence.relevance)
    return Source(read.source, passage.text, evidence.relevance, passage.heading, read.revision)


def _system(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.role == "system"]


def _exchanges(messages: list[Message]) -> list[list[Message]]:
    """Each of the user's messages, with the answers that follow it."""
    found: list[list[Message]] = []
    for message in messages:
        if message.role == "user":
            found.append([message])
        elif message.role == "assistant" and found:
            found[-1].append(message)
    return found


def _own_words(answers: list[Message]) -> str:
    return " ".join(
        each.content for each in answers if each.content not in (FORGOTTEN, NOTHING_RELEVANT, NOTED)
    )
