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
        ("Ada lives in Oslo.", "Ada has moved to Lima.", "Where does Ada live?"),
        ("We live in New York.", "We moved to Buenos Aires.", "Where do we live?"),
        ("My yoga class is on Mondays.", "My yoga class is now on Fridays.", "When is yoga?"),
        ("Standup is at 9:30.", "Standup moved to 10:15.", "When is standup?"),
        ("The code for our shed is 4471.", "Changed the shed code to 8826.", "What is the shed's code?"),
        ("I drink coffee.", "I don't drink coffee any more.", "Do I drink coffee?"),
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


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        (
            "I'm vegetarian, and I'm allergic to shellfish.",
            "I started eating fish again.",
            "What can't I eat?",
        ),
        ("I live in Oslo and work as a nurse.", "I moved to Lima.", "Where do I live and work?"),
        ("I live in Oslo.", "I moved to Linux.", "Where do I live?"),
        ("I live in Oslo.", "I moved to Lima in 1998.", "Where do I live?"),
        ("I live in Norway.", "I moved to Oslo.", "Where do I live?"),
        ("I live in London.", "I moved to Camden.", "Where do I live?"),
        ("I live in Sydney.", "I live in Bondi.", "Where do I live?"),
        ("I live in Norway.", "I live in Oslo.", "Where do I live?"),
        ("I live in Oslo.", "I live in Norway.", "Where do I live?"),
        ("I live in London.", "I live in Camden.", "Where do I live?"),
        ("I live in Berlin.", "I live in Kreuzberg.", "Where do I live?"),
        ("I live in Calcutta.", "I live in Kolkata.", "Where do I live?"),
        ("Ada lives in Oslo.", "Ada moved to Marketing.", "Where does Ada live?"),
        ("My son is Tom.", "My son is now Canadian.", "Who is my son?"),
        ("Standup is at 9:30.", "Standup moved to 214.", "When is standup?"),
        ("The review is on Monday.", "The review is now in March.", "When is the review?"),
        ("Her flight is at 9.", "Her flight is now at 7.", "When is her flight?"),
        ("I can't eat nuts.", "I can't eat nuts any more.", "Can I eat nuts?"),
        ("I worked at Initech.", "I no longer work at Initech.", "Where have I worked?"),
        ("I use C#.", "I no longer use C.", "What do I use?"),
        ("My friend lives in Oslo.", "My friend lives in Lima.", "Where do my friends live?"),
        ("I take metformin.", "I now take lisinopril.", "What do I take?"),
        ("I work at Initech.", "Started a new job at Hooli.", "Where do I work?"),
        ("Ada is French.", "Ada is now Canadian.", "What is Ada's nationality?"),
        ("The app runs on Linux.", "The app runs on Windows.", "What does the app run on?"),
        ("Yoga is on Mondays.", "Yoga is on Thursdays.", "When is yoga?"),
        ("The review is on Monday.", "The review is now at 3.", "When is the review?"),
        (
            "The flight from Oslo to Lima is at 9.",
            "The flight from Lima to Oslo is now at 7.",
            "Which flights?",
        ),
        ("I drink coffee.", "I no longer drink coffee at night.", "Do I drink coffee?"),
    ],
)
def test_a_fact_that_may_still_hold_is_neither_marked_nor_demoted(memory, clock, old, new, question):
    write(memory, clock, old, *OTHERS, new)
    hits, plain = (memory.recall(question, 3, latest_first=each) for each in (True, False))
    assert {old, new} <= set(texts(hits)) and texts(hits) == texts(plain)
    assert not any(hit.newer for hit in hits)


def test_a_question_that_names_the_old_value_gets_it_first_and_marked(memory, clock):
    _, new = write(memory, clock, "I live in Oslo.", "I live in Lima.")
    assert [hit.newer for hit in memory.recall("When did I live in Oslo?")] == [new.id, None]


def test_a_value_that_has_come_back_is_not_marked(store, clock):
    notes = ("The code is 1234", "The code is now 9071", "The code is now 1234")
    write(memory := store.tenant("a"), clock, *notes)
    assert [hit.text for hit in memory.recall("code") if hit.newer] == ["The code is now 9071"]


def test_a_change_to_one_of_two_values_marks_neither(store, clock):
    write(
        memory := store.tenant("a"), clock, "Yoga is on Monday", "Yoga is on Friday", "Yoga moved to Sunday"
    )
    assert [hit.newer for hit in memory.recall("yoga")] == [None] * 3


@pytest.mark.parametrize(
    ("old", "new", "differs", "is_marked"),
    [
        ("I live in Oslo", "I moved to Lima", "session", True),
        ("My order is 1234", "My order is now 5678", "session", False),
        ("The rent is 900", "The rent is now 500", "source", True),
        ("The rent is 900", "My rent is now 500", "source", False),
        ("Your seat is 9", "Your seat is now 5", "source", False),
    ],
)
def test_what_a_change_reaches_in_another_session_or_speakers_words(
    store, clock, old, new, differs, is_marked
):
    write(memory := store.tenant("a"), clock, {"text": old, differs: "Ada"}, {"text": new, differs: "Bo"})
    assert any(hit.newer for hit in memory.recall(old)) == is_marked


@pytest.mark.parametrize("label", ["session", "tags"])
def test_a_change_under_other_labels_marks_nothing(store, clock, label):
    memory = store.tenant("a")
    for text, name in (
        ("The limit is 5", "one"),
        ("The limit is now 7", "two"),
        ("The limit is now 9", "two"),
    ):
        write(memory, clock, {"text": text, label: name})
    assert [hit.text for hit in memory.recall("limit") if hit.newer] == ["The limit is now 7"]


def test_the_last_of_many_values_is_first_by_when_it_was_said(store, clock):
    memory = store.tenant("a")
    for day in (3, 9, 1, 7, 5):
        memory.remember(f"The code is now {day}", time=clock.now - (10 - day) * DAY)
    first, *older = memory.recall("code")
    assert not any(hit.newer for hit in memory.recall("code", latest_first=False))
    memory.remember("The code is now 99", time=clock.now + DAY)
    assert {hit.newer for hit in memory.recall("code")} == {None, first.id}
    assert first.text == "The code is now 9" and {hit.newer for hit in older} == {first.id}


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
    write(memory, clock, "Tom plays chess.", "Tom has a red bike.")
    first, *others = (hit.relevance for hit in memory.recall("Does Tom play the trombone?"))
    assert first > max(others) and len(set(others)) == len(others)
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
