"""Which of two values comes first, and when nothing is relevant. Some tests need the real embedders."""

import pytest
from stores import DAY, downloaded, texts

import fastweights as fw
from fastweights.store import USUAL_THRESHOLD
from fastweights.store.embedding import DEFAULT_EMBEDDER

OTHERS = ["Booked a table for two.", "The router is in the hall cupboard.", "Tom plays the trombone."]


@pytest.fixture(scope="module")
def embedder():
    return downloaded(DEFAULT_EMBEDDER)


@pytest.fixture
def memory(embedder, clock):
    with fw.AgentMemory(":memory:", embedder=embedder, clock=clock) as store:
        yield store.tenant("a")


def write(memory, clock, *notes):
    results = []
    for note in notes:
        clock.now += 10 * DAY
        results += memory.remember_many([note])
    return results


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        ("I live in Oslo.", "I live in Lima.", "Where do I live?"),
        ("I live in Oslo.", "Just moved to Lima.", "Where do I live?"),
        ("My manager is Dana.", "I now report to Priya.", "Who is my manager?"),
        ("Standup is at 9:30.", "Standup moved to 10:15.", "When is standup?"),
        ("I drink coffee every morning.", "I quit coffee and drink tea instead.", "What do I drink?"),
    ],
)
def test_the_latest_value_is_first_and_the_old_one_is_marked(memory, clock, old, new, question):
    *_, changed = write(memory, clock, old, *OTHERS, new)
    first, second, *_ = memory.recall(question, min_relevance=USUAL_THRESHOLD)
    assert (first.text, first.newer, second.text, second.newer) == (new, None, old, changed.id)
    assert texts(changed.conflicts) == [old] and texts(memory.recall(question, 1)) == [new]


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        (
            "The staging database runs Postgres 14.",
            "The production database runs Postgres 15.",
            "What Postgres version is staging on?",
        ),
        ("Server db-01 is at 10.0.3.17.", "Server db-02 is at 10.0.3.71.", "10.0.3.17"),
        ("Cy lives in Rome.", "Bo moved to Lima.", "Where does Cy live?"),
        ("I live in Oslo.", "My sister moved to Madrid.", "Where do I live?"),
        ("My sister lives in Oslo.", "I moved to Madrid.", "Where does my sister live?"),
        ("I live in Oslo.", "I live in Lima.", "When did I live in Oslo?"),
        (
            "The staging server is on port 80.",
            "The live server moved to port 443.",
            "Which port is the staging server on?",
        ),
        (
            "My brother's birthday is on 3 May.",
            "My mother's birthday is on 9 June.",
            "When is my brother's birthday?",
        ),
    ],
)
def test_a_text_on_another_matter_changes_nothing(memory, clock, old, new, question):
    write(memory, clock, old, *OTHERS, new)
    assert [(hit.text, hit.newer) for hit in memory.recall(question, 1)] == [(old, None)]


def test_the_last_of_many_values_is_first_by_when_it_was_said(store, clock):
    memory = store.tenant("a")
    for day in (3, 9, 1, 7, 5):
        memory.remember(f"Ada lives in town{day}", time=clock.now - (10 - day) * DAY)
    first, *older = memory.recall("Ada lives")
    assert not any(hit.newer for hit in memory.recall("Ada lives", latest_first=False))
    memory.remember("Ada lives in town99", time=clock.now + DAY)
    assert {hit.newer for hit in memory.recall("Ada lives")} == {None, first.id}
    assert first.text == "Ada lives in town9" and {hit.newer for hit in older} == {first.id}


@pytest.mark.parametrize("start", ["I like", "Ada is allergic to", "We visited"])
def test_a_second_liking_or_deed_changes_nothing(store, clock, start):
    write(store.tenant("a"), clock, f"{start} one", f"{start} two")
    assert [hit.newer for hit in store.tenant("a").recall(start)] == [None, None]


@pytest.mark.parametrize("differs", [dict(source="Bo"), dict(metadata={"user": 2}), dict(trust="untrusted")])
def test_another_speaker_or_a_stranger_changes_nothing(store, clock, differs):
    memory, labels = store.tenant("a"), dict(source="Ada", metadata={"user": 1})
    *_, new = write(
        memory, clock, dict(text="I live in Oslo", **labels), dict(text="I live in Lima", **labels | differs)
    )
    if "trust" in differs:
        memory.approve(new.id)
    assert [hit.newer for hit in memory.recall("live")] == [None, None]


def test_a_match_on_a_superseded_item_leads_to_its_successor(store, clock):
    memory = store.tenant("a")
    old, *_ = write(
        memory, clock, "The manager is Dana", *OTHERS, "The office manager left a note on the lift"
    )
    new = memory.remember("Reporting to Priya", supersedes=memory.remember("Omar", supersedes=old.id).id)
    assert [hit.id for hit in memory.recall("manager Dana", 1, min_relevance=0.5)] == [new.id]
    assert memory.recall("manager Dana", source="nobody") == []
    memory.forget(new.id)
    assert not {"The manager is Dana", "Omar"} & set(texts(memory.recall("manager Dana")))


def test_an_amendment_supersedes_what_it_may_and_stands_beside_the_rest(store):
    user, model = store.tenant("a"), store.tenant("a", trust="ordinary")
    old, rule = user.remember("The manager is Dana"), user.remember("Be brief", "procedural")
    first = model.remember("Reporting to Omar", source="model", amends=old.id)
    second = model.remember("Priya", source="model", amends=first.id)
    assert [(hit.id, hit.newer) for hit in user.recall("manager", 2)] == [
        (second.id, None),
        (old.id, second.id),
    ]
    assert [user.get(each.id).state for each in (old, first)] == ["current", "superseded"]
    for writer, id in ((model, rule.id), (store.tenant("a", trust="untrusted"), old.id)):
        with pytest.raises(ValueError, match="cannot supersede"):
            writer.remember("No", amends=id)
    user.revoke("model")
    assert [(hit.id, hit.newer) for hit in user.recall("manager", 1)] == [(old.id, None)]


def test_a_threshold_keeps_answers_and_returns_nothing_without_one(memory, clock):
    write(memory, clock, "Ada is allergic to peanuts.", "The puppy chewed my shoes.", *OTHERS)

    def found(question):
        return texts(memory.recall(question, min_relevance=USUAL_THRESHOLD))

    assert found("dog ruined footwear")[0] == "The puppy chewed my shoes."
    assert found("Which instrument does Tom play?") == ["Tom plays the trombone."]
    assert found("What is my blood type?") == found("How much does Tom earn?") == []
    assert len(memory.recall("What is my blood type?")) == 5
    write(memory, clock, "What is my blood type?", "The flight is on 3 July, with the code XK7P2Q.")
    assert found("What is my blood type?") == [] and "flight" in found("XK7P2Q")[0]
    assert texts(memory.remember("Peanuts do not give Ada any allergy.").conflicts) == [
        "Ada is allergic to peanuts."
    ]


@pytest.mark.slow
def test_a_multilingual_embedder_finds_across_languages():
    embedder = downloaded("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    notes = {
        "Meine Schwester wohnt in Hamburg.": "Where does my sister live?",
        "我对花生过敏。": "¿A qué soy alérgico?",
        "موعد الطبيب يوم الخميس": "Quand est mon rendez-vous chez le médecin ?",
        "The car is parked behind the station.": "Где стоит машина?",
    }
    with fw.AgentMemory(":memory:", embedder=embedder) as store:
        store.tenant("a").remember_many(list(notes))
        assert {store.tenant("a").recall(question)[0].text: question for question in notes.values()} == notes
