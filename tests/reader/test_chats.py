"""`Reader.chat`: turns, saved chats, and what `forget` takes from them and from the index."""

import json
import shutil
from pathlib import Path

import pytest
from answering import (
    NOTHING,
    Embedder,
    all_bytes,
    assistant,
    open_reader,
    reader_of_both,
    script,
    sources,
    text_of,
    user,
)

from fastweights.common.errors import InputError
from fastweights.reader.answering.turns import is_small_talk, is_statement, statements

CODE, CAT, ABOUT_CAT = "What is the vault code?", "My cat is called Biscuit.", "What is my cat called?"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "memory"


@pytest.fixture
def reader(folder):
    with reader_of_both(folder) as opened:
        yield opened


def contents(reader, name="a"):
    return [message["content"] for message in reader.chat_history(name)]


def test_a_greeting_reaches_the_model_and_a_statement_is_noted(reader):
    prompts = script(reader, "Hi.")
    answers = [reader.chat(turn) for turn in ("Hello!", CAT, "Where is Mongolia?")]
    assert [answer.text for answer in answers] == ["Hi.", "Noted.", NOTHING]
    assert len(prompts) == 1 and not any(answer.sources for answer in answers)


def test_a_follow_up_finds_its_subject_and_only_it_sees_the_chat(reader):
    prompts, earlier = script(reader), [user("Who founded Kethra?"), assistant("Marsh did.")]
    assert reader.chat([*earlier, user("and when was he born?")]).sources[0].text == "He was born in Dundee."
    assert sources(reader.chat([*earlier, user(CODE)])) == ["handbook"]
    assert ["Marsh did." in text_of(prompt) for prompt in prompts] == [True, False]
    assert reader.chat([*earlier, user("What about Mongolia?")]).text == NOTHING


def test_a_statement_that_has_left_the_window_is_recalled_for_its_chat_alone(reader, folder):
    prompts, chatter = script(reader), [user("Thanks!"), assistant("You are welcome. " * 3)] * 9
    earlier = [{"role": "system", "content": "Be brief."}, user(CAT), assistant("Noted."), *chatter]
    reader.chat([*earlier, user("Hello")])
    assert text_of(prompts[0]).startswith("Be brief.") and "welcome" in text_of(prompts[0])
    assert "Biscuit" not in text_of(prompts[0]) and len(prompts[0]) <= 300
    (source,) = reader.chat([*earlier, user(ABOUT_CAT)]).sources
    assert (source.source, source.text, source.revision) == ("chat", CAT, None) and CAT in text_of(prompts[1])
    assert sources(reader.chat(f"{CAT} {ABOUT_CAT}")) == ["chat"]
    assert reader.chat(ABOUT_CAT).text == reader.ask(ABOUT_CAT).text == NOTHING
    assert b"Biscuit" not in all_bytes(folder)


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        ("Hello! How are you?", "small talk"),
        ("ok, thanks", "small talk"),
        ("My cat is called Biscuit.", "statement"),
        ("Hi! i live in lima", "statement"),
        ("Hi! Who signs?", "question"),
        ("who is the signer", "question"),
        ("I am new. Please tell me about refunds.", "question"),
        ("I want to know the code.", "question"),
        ("capital of Mongolia", "question"),
    ],
)
def test_kinds_of_turn(turn, kind):
    assert (is_small_talk(turn), is_statement(turn)) == (kind == "small talk", kind == "statement")


def test_only_what_a_turn_tells_is_kept_as_a_statement():
    assert statements("I am Ada. Where is Lima? I like tea.") == "I am Ada. I like tea."


def test_a_chat_that_comes_back_is_not_embedded_again(folder):
    with reader_of_both(folder, embedder=(embedder := Embedder())) as reader:
        for said in (CAT, "My dog is Rex.", CAT):
            assert (
                CAT
                in [
                    each.text for each in reader.chat([user(said), user(ABOUT_CAT)], max_new_tokens=1).sources
                ]
            ) == (said == CAT)
    assert embedder.texts.count(CAT) == 1


def test_a_chats_vectors_do_not_outlive_their_embedder(reader):
    """A server closes the index when its folder changes, and the saved one may have another embedder."""
    chat = [user(CAT), user(ABOUT_CAT)]
    reader.chat(chat, max_new_tokens=1)
    reader._answerer.close()
    reader._answerer._index._embedder = lambda texts: Embedder()(texts).repeat(2, 1)
    assert sources(reader.chat(chat, max_new_tokens=1)) == ["chat"]


def test_an_earlier_question_or_answer_is_no_source(reader):
    assert reader.chat([user(ABOUT_CAT), assistant(CAT), user(ABOUT_CAT)]).text == NOTHING


def test_a_named_chat_survives_a_restart_and_others_do_not_see_it(reader, folder):
    reader.chat([{"role": "system", "content": "Old."}, user(CAT)], name="a")
    reader.close()
    with open_reader(folder) as again:
        prompts = script(again)
        assert sources(again.chat(ABOUT_CAT, name="a")) == ["chat"] and text_of(prompts[0]).startswith("Old.")
        assert again.chat(ABOUT_CAT, name="b").text == NOTHING
        again.chat([{"role": "system", "content": "New."}, user("Hi")], name="a")
        assert contents(again) == ["New.", CAT, "Noted.", ABOUT_CAT, "Yes.", "Hi", "Yes."]
        assert "Old." not in text_of(prompts[1])


def test_a_turn_that_fails_is_not_saved(reader):
    with pytest.raises(ZeroDivisionError):
        reader.chat(CAT, name="a", on_text=lambda piece: 1 / 0)
    assert contents(reader) == []


@pytest.mark.parametrize(
    ("messages", "name", "phrase"),
    [
        ([], None, "give a list"),
        (["Hi"], None, "just role and content"),
        ([{"role": "tool", "content": "Hi"}], None, "give one of system, user, assistant"),
        ([user("Hi"), assistant("Hi")], None, "nothing to answer"),
        ([{"role": "system", "content": "x" * 300}, user("Hi")], None, "system message"),
        ([assistant("Hi"), user("Hi")], "a", "only the new messages"),
        ("Hi", "../a", "letters, digits"),
        ("Hi", "", "letters, digits"),
    ],
)
def test_bad_messages_are_refused(folder, messages, name, phrase):
    with open_reader(folder) as reader, pytest.raises(InputError, match=phrase):
        reader.chat(messages, name=name, on_text=pytest.fail)


def test_a_read_only_reader_saves_no_chat(reader, folder):
    with open_reader(folder, read_only=True) as onlooker, pytest.raises(InputError, match="read-only"):
        onlooker.chat("Hi", name="a", on_text=pytest.fail)


@pytest.mark.parametrize(("content", "phrase"), [("{", "is damaged"), ('{"format_version": 2}', "upgrade")])
def test_a_chat_that_cannot_be_read_is_left_as_it_is(reader, folder, content, phrase):
    (file := folder / "chat-a.json").write_text(content)
    with pytest.raises(InputError, match=phrase):
        reader.chat("Hi", name="a")
    assert file.read_text() == content


def test_a_stored_chat_goes_on(reader, folder):
    shutil.copy(Path(__file__).parents[1] / "formats" / "v1" / "chat" / "chat-a.json", folder)
    assert contents(reader) == ["Be brief.", "Zoë has a cat 🐈.", "Noted.", CODE, "It is kestrel9041."]
    assert reader.chat("Has Zoë a cat?", name="a", max_new_tokens=1).sources[0].text == "Zoë has a cat 🐈."
    reader.forget("handbook")
    assert contents(reader)[4] == "[forgotten]"


# Forgetting


@pytest.fixture
def quoted(reader):
    """The reader, with the chat "a", which has the handbook's code in an answer, its echo and a quotation."""
    script(reader, "Marsh.")
    reader.chat(CAT, name="a")
    reader.chat("Who founded Kethra?", name="a")
    script(reader, "Kestrel9041")
    for turn in (CODE, "Thanks!", "So the vault code is kestrel9041?"):
        reader.chat(turn, name="a")
    return reader


def check_erased(reader, folder):
    assert not any(word in all_bytes(folder).lower() for word in (b"kestrel", b"ysold"))
    kept = [CAT, "Noted.", "Who founded Kethra?", "Marsh.", CODE, "[forgotten]", "Thanks!"]
    assert contents(reader)[:10] == [*kept, *["[forgotten]"] * 3]


def test_forget_takes_a_text_from_the_bytes_of_the_index_and_of_chats(quoted, folder):
    assert b"kestrel" in (folder / "index.db").read_bytes()
    quoted.forget("handbook")
    check_erased(quoted, folder)
    assert b"Dundee" in (folder / "index.db").read_bytes()
    assert quoted.chat(CODE, name="a").text == NOTHING


def test_forgetting_an_earlier_text_leaves_the_later_one_to_answer_from(quoted, folder):
    quoted.forget("diary")
    assert not any(word in all_bytes(folder).lower() for word in (b"marsh", b"dunde"))
    assert contents(quoted)[3:6] == ["[forgotten]", CODE, "Kestrel9041"]
    assert sources(quoted.ask(CODE)) == ["handbook"] and quoted.ask("Who founded Kethra?").text == NOTHING


def test_without_passages_any_answer_may_repeat_any_text(folder):
    with reader_of_both(folder, passages=False) as reader:
        script(reader, "kestrel9041")
        reader.chat(CODE, name="a")
        reader.forget("handbook")
        assert contents(reader) == [CODE, "[forgotten]"]


def test_the_next_writer_finishes_an_erasure_that_was_cut_short(quoted, folder, monkeypatch):
    (drafts := folder / ".fastweights-killed.draft").mkdir()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fastweights.reader.answering.answerer.erase_from_index", lambda *arguments: 1 / 0)
        quoted.forget("handbook")
    quoted.close()
    drafts.mkdir()
    shutil.copy(folder / "index.db", drafts)
    with open_reader(folder) as again:
        check_erased(again, folder)


def test_on_a_full_disk_forget_deletes_the_index(quoted, folder, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("fastweights.reader.answering.index._Index.save", fail)
    quoted.forget("handbook")
    check_erased(quoted, folder)


def test_a_damaged_chat_is_reported_and_the_others_are_erased(quoted, folder):
    (folder / "chat-0.json").write_text("{")
    with pytest.raises(InputError, match=r"may still quote .*chat-0.json is damaged"):
        quoted.forget("handbook")
    check_erased(quoted, folder)


def test_a_command_beside_the_writer_does_not_bring_a_forgotten_text_back(reader, folder):
    with open_reader(folder, read_only=True) as command:
        command._answerer.saves = True
        script(command, "Kestrel9041")

        def forget_midway(piece):
            if reader.revision == 2:
                reader.forget("handbook")

        assert sources(command.chat(CODE, name="a", on_text=forget_midway)) == ["handbook"]
        assert command.ask(CODE).text == NOTHING
    assert b"kestrel" not in all_bytes(folder).lower()


def test_a_text_that_was_rolled_back_is_hidden_and_can_be_forgotten_after_it_is_dropped(folder):
    with reader_of_both(folder, keep=2) as reader:
        script(reader, "Kestrel9041")
        reader.chat(CODE, name="a")
        reader.rollback(1)
        prompts = script(reader)
        reader.chat("Thanks!", name="a")
        assert "Kestrel" not in text_of(prompts[0]) and contents(reader)[1] == "Kestrel9041"
        reader.read("Owls hunt.")
        assert reader.kept == (0, 1, 3) and reader.forget("handbook") == 0
    assert b"kestrel" not in all_bytes(folder).lower()
    assert json.loads((folder / "chat-a.json").read_bytes())["messages"][1]["content"] == "[forgotten]"
