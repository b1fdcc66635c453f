"""Answering a question from what a folder has read: `Reader.ask` and `Reader.chat` end here.

This is memory as context: passages are recalled into the window, and the model answers from them.

    turns       what kind of turn it is, and what a follow-up is about
    evidence    the passages that bear on it, from the folder's texts and from what the user has said
    prompts     the best sentences of those, the question, and as much of the chat as fits, as token ids
    replies     the answer's text
    chats       a named chat's file
"""

from contextlib import closing
from dataclasses import dataclass

from fastweights.common.errors import InputError
from fastweights.reader.chats import FORGOTTEN, Message, SavedChat, blanked, erase_from_chats, with_reads
from fastweights.reader.derived import changing, forgotten_reads
from fastweights.reader.evidence import Candidate, ChatIndex, DocumentIndex, Evidence, erase_from_index, judge
from fastweights.reader.folder import MemoryFolder
from fastweights.reader.learning import ModelWithMemory
from fastweights.reader.log import LogEntry
from fastweights.reader.memory import Tensors
from fastweights.reader.passages import fits, pieces
from fastweights.reader.prompts import Prompter
from fastweights.reader.replies import FinishReason, Options, reply
from fastweights.reader.turns import Query, is_small_talk, is_statement, query_for, statements, topic_terms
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
        self._folder, self._model, self._prompter = folder, model, Prompter(model.base)
        self._size = min(_PASSAGE_TOKENS, model.settings.window // 2)
        self._index = DocumentIndex(folder, self._size, self._prompter.count, embedder)
        self._said = ChatIndex(self._size, self._prompter.count)  # for the named chat that spoke last

    def ask(self, question: Message, learned: Tensors, options: Options) -> Answer:
        self._check_fits([], question.content, options)
        return self.answer([], question.content, self.evidence(question.content, options), learned, options)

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
        if any(message.role == "system" for message in messages):
            earlier = [message for message in earlier if message.role != "system"]
        answer, recalled = self._turn([*earlier, *messages], self._said, learned, options)
        shown = [(source.revision, source.text) for source in answer.sources if source.revision]
        if answer.new_tokens and not self._model.settings.passages:
            shown = [(read.revision, "") for read in self._folder.documents()]  # It may be from any of them.
        quotable = [(each.read.revision, each.passage.text) for each in recalled if each.read]
        chat.append(with_reads(earlier, messages, answer.text, shown, quotable))
        return answer

    def prepare(self) -> None:
        """Loads the embedder and updates the index now, and not at the first question."""
        if self._model.settings.passages and (reads := self._reads()):
            self._index.update(reads, save=self.saves, progress=self.progress)
            self._index.embedder()

    def erase_forgotten(self) -> None:
        """Takes the texts that the log shows as forgotten out of the saved index and chats."""
        with changing(self._folder) as forgotten:
            erase_from_index(self._folder, forgotten)
            erase_from_chats(self._folder, forgotten)

    def close(self) -> None:
        self._index.close()
        self._said.close()

    def evidence(self, question: str, options: Options) -> list[Evidence]:
        """The folder's passages that are relevant enough, best first."""
        query = Query(question)
        return self._judged(query, self._candidates(query, self._reads()), options)

    def answer(
        self,
        earlier: list[Message],
        question: str,
        evidence: list[Evidence],
        learned: Tensors,
        options: Options,
        otherwise: str = NOTHING_RELEVANT,
    ) -> Answer:
        """The model's answer from `evidence`. Without any it is `otherwise`, unless none is required."""
        if evidence or not (self._model.settings.passages and options.min_score):
            return self._generated(earlier, question, evidence, learned, options)
        if options.on_text:
            options.on_text(otherwise)
        return Answer(otherwise, [])

    def _turn(
        self, messages: list[Message], said: ChatIndex, learned: Tensors, options: Options
    ) -> tuple[Answer, list[Candidate]]:
        """The answer to the last of `messages`, and the passages that were considered."""
        reads, question = self._reads(), messages[-1].content
        # An answer from a text that was rolled back stays in the file, and must not be seen.
        gone = {read for message in messages for read in message.reads} - {read.revision for read in reads}
        earlier = blanked(messages[:-1], gone)
        self._check_fits(earlier, question, options)
        if is_small_talk(question):
            return self._generated(earlier, question, [], learned, options), []
        pairs = [(asked.content, _own_words(rest)) for asked, *rest in _exchanges(earlier)]
        query = query_for(question, pairs)
        candidates = self._candidates(query, reads)
        states = is_statement(question)
        if not states and (told := [text for asked, _ in pairs if (text := statements(asked))]):
            candidates = said.candidates(query.text, told, self._index.embedder()) + candidates
        evidence, otherwise = self._judged(query, candidates, options), NOTED if states else NOTHING_RELEVANT
        return self.answer(earlier, question, evidence, learned, options, otherwise), candidates

    def _reads(self) -> list[LogEntry]:
        """The current revision's. A read-only reader leaves out what a writer has forgotten since."""
        forgotten = set() if self._folder.writable else forgotten_reads(self._folder)
        return [read for read in self._folder.documents() if read.revision not in forgotten]

    def _candidates(self, query: Query, reads: list[LogEntry]) -> list[Candidate]:
        if not (self._model.settings.passages and reads):
            return []
        self._index.update(reads, save=self.saves, progress=self.progress)
        return self._index.candidates(query.text, reads)

    def _judged(self, query: Query, candidates: list[Candidate], options: Options) -> list[Evidence]:
        if not (
            candidates := [each for each in candidates if query.needed <= term_set(each.passage.headed())]
        ):
            return []
        judged = judge(query.text, candidates, self._index.embedder())
        return [
            each for each in judged if each.relevance >= max(options.min_score, judged[0].relevance - _CLOSE)
        ]

    # Filling the window: the question and room for the answer come first, then passages, then the chat.

    def _room(self, options: Options) -> int:
        """The most tokens in a prompt."""
        window = self._model.settings.window
        return window - min(options.max_new_tokens, window // 4)

    def _check_fits(self, earlier: list[Message], question: str, options: Options) -> None:
        window, system = self._model.settings.window, _system(earlier)
        passage = self._model.settings.passages
        room = self._room(options) - window // 16 * passage
        text = "".join(message.content for message in system) + question
        if (
            not fits(text, room, self._prompter.count)
            or len(self._prompter.ids(system, question, ["."] * passage)) > room
        ):
            asked = "the question and the system message leave" if system else "the question leaves"
            raise InputError(
                f"{asked} no room for {'a passage and ' * passage}an answer in the window of {window} "
                "tokens; shorten it, or make a memory with a larger window"
            )

    def _generated(
        self,
        earlier: list[Message],
        question: str,
        evidence: list[Evidence],
        learned: Tensors,
        options: Options,
    ) -> Answer:
        system, room, prompter = _system(earlier), self._room(options), self._prompter
        excerpts: list[str] = []
        sources = []
        for each in evidence:
            if (excerpt := each.excerpt()) not in excerpts:
                if not excerpts:
                    excerpt = self._shortened(excerpt, system, question, room)
                elif len(prompter.ids(system, question, [*excerpts, excerpt])) > room:
                    continue
                excerpts.append(excerpt)
            sources.append(_source(each))
        prompt = prompter.ids(system, question, excerpts)
        recent: list[Message] = []
        for exchange in reversed(_exchanges(earlier)):
            if any(message.content in (FORGOTTEN, NOTHING_RELEVANT) for message in exchange):
                continue  # The model would imitate these.
            recent = exchange + recent
            if not fits("".join(message.content for message in exchange), room, prompter.count):
                break
            if len(longer := prompter.ids(system + recent, question, excerpts)) > room:
                break
            prompt = longer
        # With passages, the model is as it was trained. Without them, the memory is all that it has.
        learned = {} if self._model.settings.passages else learned
        made = reply(self._model, learned, prompt, options, prompter.stops, capital=bool(excerpts))
        return Answer(made.text, sources, made.finish_reason, len(prompt), made.new_tokens)

    def _shortened(self, excerpt: str, system: list[Message], question: str, room: int) -> str:
        """`excerpt` if it fits, and otherwise the part of it that has most of the question's words."""
        asked, count = topic_terms(question), self._prompter.count
        while (excess := len(self._prompter.ids(system, question, [excerpt])) - room) > 0 and len(
            excerpt
        ) > 1:
            parts = pieces(excerpt, count(excerpt) - excess, count)
            excerpt = max(parts, key=lambda part: len(asked & term_set(part)))
        return excerpt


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
