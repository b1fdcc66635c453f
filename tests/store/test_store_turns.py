"""Stored questions, speakers' names and profiles. Most tests need the real embedder."""

import random

import pytest
from stores import downloaded, texts

import fastweights as fw
from fastweights.store import USUAL_THRESHOLD
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder
from fastweights.store.texts.turns import ASKS, ONLY_ASKS, label_terms, marks

OTHERS = ["Booked a table for two.", "The router is in the hall cupboard.", "Tom plays the trombone."]
PROFILE = ["My name is Ada.", "I live in Oslo.", "I work as a nurse.", "I am allergic to peanuts."]


@pytest.fixture(scope="module")
def embedder():
    model, known = downloaded(DEFAULT_EMBEDDER), {}

    def embed(batch):
        if new := [text for text in batch if text not in known]:
            known.update(zip(new, model(new), strict=True))
        return [known[text] for text in batch]

    return Embedder.of(embed)


@pytest.fixture
def real(embedder, clock):
    with fw.AgentMemory(":memory:", embedder=embedder, clock=clock) as store:
        yield store


@pytest.mark.parametrize(
    "text",
    [
        "Where do I live?",
        "where do i live",
        "whats my dog called",
        "which area did u end up in",
        "do you know my name",
        "Ada: Who signs?! 🙂",
        "[9:30] Ada Byron: hey, how old is she",
        "Remind me where I live.",
        "Who? When?\nWhy?",
        "我住在哪里？",
        "أين أسكن؟",
    ],
)
def test_a_text_that_only_asks(text):
    assert marks(text) & ONLY_ASKS


@pytest.mark.parametrize(
    "text",
    [
        "When I was ten we lived in Oslo",
        "What matters is speed.",
        "What a day it was",
        "How to reset the router",
        "Do the dishes",
        "Have a nice day",
        "Remind me to call Bo",
        "See example.org/?page=2",
        'The security question is "Where were you born?"',
        "Will Smith is my dentist",
        "Ada: ",
        "...",
    ],
)
def test_a_text_that_asks_nothing(text):
    assert not marks(text) & ASKS


@pytest.mark.parametrize("text", ["I live in Oslo, where should I eat?", "Oslo. " * 3000 + "A?"], ids=len)
def test_a_text_that_tells_and_asks(text):
    assert marks(text) & (ASKS | ONLY_ASKS) == ASKS


def test_only_a_name_before_a_colon_is_a_label():
    assert label_terms("**Ada Byron** (8 May): Hello") == ["ada:", "byron:"]
    assert not any(map(label_terms, ["Meet at 9: bring tea", "https://example.org", "Ada said this: no"]))


@pytest.mark.parametrize("answer", ["I live in Oslo.", "Home is a flat in Oslo."])
@pytest.mark.parametrize("tier", ["episodic", "semantic"])
@pytest.mark.parametrize("seed", range(3))
def test_a_stored_question_does_not_outrank_its_answer(real, answer, tier, seed):
    questions = [
        "Where do I live?",
        "where is it that i live",
        "What is my dog's name?",
        "Tell me where I live.",
    ]
    notes = random.Random(seed).sample([answer, *questions, *OTHERS], 8)
    (memory := real.tenant("a")).remember_many(notes, tier=tier)
    for query in ("Where do I live?", "where i live"):
        hits = memory.recall(query)
        assert hits[0].text == answer and len(hits) == len(notes)
        assert all(hit.relevance < USUAL_THRESHOLD for hit in hits if hit.text in questions)
    assert memory.recall("What did I ask about the dog?")[0].text == "What is my dog's name?"


def test_a_question_that_was_put_to_nobody_lifts_no_note(real):
    (memory := real.tenant("a")).remember_many(["Ada's home is in Oslo.", "Where does Ada live?", *OTHERS])
    (alone := real.tenant("b")).remember_many([item.text for item in memory.items()], tier="semantic")
    hits, expected = (each.recall("Where does Ada live?") for each in (memory, alone))
    assert [(hit.text, hit.score) for hit in hits] == [(hit.text, hit.score) for hit in expected]
    assert hits[0].text == "Ada's home is in Oslo."


def test_a_long_question_is_relevant_for_what_it_tells(real):
    text = "Which shelves would hold up best against the damp wall behind our chest freezer and two kayaks?"
    (memory := real.tenant("a")).remember_many([text, *OTHERS])
    assert texts(memory.recall("Do we have kayaks or a freezer?", min_relevance=USUAL_THRESHOLD)) == [text]


@pytest.mark.parametrize("way", ["source", "label"])
@pytest.mark.parametrize("question", ["Where do you live?", "where do you live"])
def test_the_reply_goes_ahead_of_the_question_that_has_the_words(real, way, question):
    chat = [*zip(["Bo", "Ada", "Bo"], OTHERS, strict=True), ("Ada", "Hi"), ("Bo", question), ("Ada", "Oslo.")]
    (memory := real.tenant("a")).remember_many(
        dict(text=text, source=name) if way == "source" else f"{name}: {text}" for name, text in chat * 2
    )
    memory.remember_many(["Ada: Bye."] * (way == "label"))
    assert memory.recall("Where does Ada live?", min_relevance=USUAL_THRESHOLD)[0].text.endswith("Oslo.")


@pytest.mark.parametrize("question", ["Where do I live?", "Can you tell me where I live?"])
def test_an_assistants_shrug_is_no_answer(real, question):
    turns = ["Home is a flat in Oslo.", "Noted.", question, "I cannot know that."]
    (memory := real.tenant("a")).remember_messages(
        dict(role=("user", "assistant")[i % 2], content=text) for i, text in enumerate(turns)
    )
    assert memory.recall(question)[0].text == turns[0]


def test_a_name_that_many_events_have_is_not_embedded(store, monkeypatch):
    memory, embedded = store.tenant("a"), []
    memory.remember_many([f"Thanks, Ada! w{n}" for n in range(9)])
    memory.remember_many([f"Thanks, Bo! w{n}" for n in range(9)], trust="untrusted")
    memory.remember_many([f"Thanks, Bo! w{n}" for n in range(9)], tier="semantic")
    embed = store._store.embed
    monkeypatch.setattr(store._store, "embed", lambda batch, query: embedded.extend(batch) or embed(batch))
    for query in ("Does Ada row?", "Who is Ada?", "Does Bo row?"):
        memory.recall(query)
    assert embedded == ["Does  row?", "Who is Ada?", "Does Bo row?"]


@pytest.mark.parametrize(
    "query",
    [
        "What do you know about me?",
        "tell me about myself",
        "Who am I?",
        "what do u know about me",
        "What have I told you so far?",
        "Summarize everything you remember about the user.",
    ],
)
def test_a_question_about_oneself_gets_a_profile(real, query):
    memory = real.tenant("a")
    memory.remember_many(
        [*PROFILE, *OTHERS, "What do you know about me?", "I like tea.", "I like green tea."]
    )
    memory.remember("I know nothing about you, as I am an assistant.", source="assistant")
    memory.remember_document("We know that you live in a city, and we like you.", source="flyer.md")
    assert set(texts(memory.recall(query, 5))) > set(PROFILE)
    assert len(memory.recall(query, min_relevance=USUAL_THRESHOLD, source=["chat", "flyer.md"])) >= 6
    assert memory.recall(query, min_relevance=USUAL_THRESHOLD, source="flyer.md") == []


def test_a_profile_is_of_the_speaker_who_is_named_and_a_topic_gets_none(real):
    memory = real.tenant("a")
    memory.remember_many(PROFILE, source="Ada")
    memory.remember_many(["My name is Bo.", "I live in Lima.", "Ada has a cat.", *OTHERS], source="Bo")
    assert set(texts(memory.recall("What do you know about Ada?", 5))) == {*PROFILE, "Ada has a cat."}
    memory.remember_document("Anyone may copy this program.", source="LICENSE")
    assert memory.recall("Summarise LICENSE", min_relevance=0.3)[0].source == "LICENSE"
    assert texts(memory.recall("Tell me what you know about the router", 1)) == [OTHERS[1]]
    memory.remember_many(notes := ["The list is on the fridge.", "A user profile holds the settings."])
    assert [
        memory.recall(query)[0].text for query in ("Show me the list", "What is a user profile?")
    ] == notes


def test_an_introduction_gives_a_name_and_small_talk_is_no_profile(real):
    memory, hello = real.tenant("a"), "I'm Priya, and I work as a night nurse in Leeds."
    facts = [hello, "My sister Anika is getting married.", "My car is a Fiesta.", "I took up bouldering."]
    memory.remember_many([*facts, "ok", "Thanks", "What a lovely name. How old is he?", "Seven."])
    assert texts(memory.recall("What's my name?", 1)) == [hello]
    assert set(texts(memory.recall("What do you know about me?", 4))) == set(facts)
    memory.remember("My name is Priya Rao.")
    assert texts(memory.recall("Do you know my name?", 1)) == ["My name is Priya Rao."]


def test_a_date_without_a_year_finds_a_passage_of_any_year(real):
    memory, days = real.tenant("a"), [f"{day} March 2003" for day in range(1, 9)]
    memory.remember_document("".join(f"# Sales\nOn {day} we sold 40.\n" for day in days))
    assert all(day in memory.recall(f"Sales on {day[:-5]}?", 1)[0].text for day in days)
    assert memory.recall("Sales on 29 February?")


def test_a_graphs_store_ranks_as_recall_does(real):
    pytest.importorskip("langgraph")
    from fastweights.store.langgraph import LangGraphStore

    notes = [*PROFILE, "Where do I live?", "I moved to Lima.", "What is your dog called?", "Rex.", *OTHERS]
    memory, graph = real.tenant("a"), LangGraphStore(real.tenant("b"))
    for key, text in enumerate(notes):
        memory.remember(text)
        graph.put(("ada",), str(key), {"text": text})
    for query in ("Where do I live?", "dog's name", "What do you know about me?"):
        found = [(item.value["text"], item.score) for item in graph.search(("ada",), query=query)]
        assert found == [(hit.text, pytest.approx(hit.score)) for hit in memory.recall(query)]
    graph.put(("bo",), "home", {"text": "I moved to Paris."})
    assert [hit.text for hit in real.tenant("b").recall("Where do I live?") if hit.newer] == [PROFILE[1]]


def test_a_bare_reply_is_lifted_by_the_question_before_it_and_not_by_the_rest_of_that_turn(real):
    memory, dog = real.tenant("a"), "My dog is called Biscuit."
    memory.remember_many([dog, *OTHERS, "What a lovely name. How old is he?", "Seven."])
    assert "Seven." not in texts(memory.recall("What is my dog's name?", 3))
    assert "Seven." in texts(memory.recall("How old is my dog?", 3))
