"""`fastweights ask` and `fastweights chat`."""

import io
import json
import shutil
from pathlib import Path

import pytest
from answering import HANDBOOK, NOTHING, model
from stores import save_embedder
from tiny_models import TOKENIZER

import fastweights as fw
from fastweights.cli import main

ASK = ["ask", "What is the vault code?", "--memory", "memory", "--tokens", "4"]
CHAT = ["chat", "--memory", "memory", "--tokens", "4"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    model().save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    with fw.Reader.open(folder / "memory", folder / "model", probe_margin=float("inf")) as reader:
        reader.read(HANDBOOK + "\x1b[2J", source="hand\nbook")
    return folder / "memory", ["--embedder", save_embedder(folder / "embedder")]


@pytest.fixture
def run(made, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(made[0], "memory")

    def output(*arguments, lines="", terminal=False):
        monkeypatch.setattr("sys.stdin", stream := io.StringIO(lines))
        stream.isatty = lambda: terminal
        assert main(list(arguments)) == 0
        return capsys.readouterr()

    return output


def test_ask_prints_the_answer_and_its_sources_beside_a_writer(run, made):
    with fw.Reader.open("memory") as reader:
        printed = run(*ASK, *made[1], "--min-score", "0.25").out
        # The index was saved, and names its embedder.
        answer = json.loads(run(*ASK, "--json", "--min-score", "0.25").out)
        assert answer["text"] == reader.ask(ASK[1], max_new_tokens=4, min_score=0.25).text
    source = answer["sources"][0]
    assert (source["source"], source["text"]) == ("hand\nbook", "The vault code is kestrel9041.\x1b[2J")
    assert (
        f"\n  [1] hand\\nbook, Vault ({source['score']:.2f}): The vault code is kestrel9041.\\x1b[2J\n"
        in printed
    )
    declined = run(*ASK, "--min-score", "1")
    assert declined.out == f"{NOTHING}\n" and "--min-score would use: hand\\nbook, Vault (" in declined.err


def test_an_edited_file_answers_with_its_new_text_and_an_empty_memory_is_pointed_out(run):
    for text, replaces in (("The ferry leaves at 7.", False), ("The ferry leaves at 9.", True)):
        Path("ferry.txt").write_text(text)
        printed = run("read", "ferry.txt", "--memory", "memory", "--no-plot").out
        assert ("in place of its earlier text" in printed) == replaces
        answer = run("ask", "When does the ferry leave?", *ASK[2:], "--min-score", "0", "--json").out
        assert [each["text"] for each in json.loads(answer)["sources"] if "ferry" in each["text"]] == [text]
    with fw.Reader.open("memory") as reader:
        assert reader.forget("ferry.txt") == 2
        reader.rollback(0)
    assert "holds no text" in run(*ASK).err


@pytest.mark.slow
def test_a_chat_from_a_pipe_goes_on_after_a_restart(run, made):
    def turn(line, *options):
        return json.loads(run(*CHAT, *made[1], "--json", "--min-score", "0.99", *options, lines=line).out)

    assert turn("\ufeffMy cat is Biscuit.\r\n\n")["text"] == "Noted."
    assert turn("My cat is Biscuit?", "--min-score", "0.3")["sources"][0]["source"] == "chat"
    turn("I am Bo.", "--name", "bo", "--system", "Be brief.")
    turn("I am Ada.", "--new")
    with fw.Reader.open("memory") as reader:
        said = [[message["content"] for message in reader.chat_history(name)] for name in ("default", "bo")]
    assert said == [["I am Ada.", "Noted."], ["Be brief.", "I am Bo.", "Noted."]]


def test_at_a_terminal_a_bad_turn_does_not_end_the_chat(run, made):
    out, err = run(*CHAT, *made[1], "--min-score", "1", lines="x" * 600 + "\nI am Bo.\n", terminal=True)
    assert out == "Noted.\n" and "0 earlier messages" in err and "error: the question leaves no room" in err


def test_a_folder_without_passages_answers_with_a_warning(run, made):
    fw.Reader.open("bare", made[0].with_name("model"), passages=False).close()
    out, err = run("ask", "Who?", "--memory", "bare", "--tokens", "2", "--json")
    assert json.loads(out)["prompt_tokens"] and not json.loads(out)["sources"] and "keeps no passages" in err


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["ask", " ", "--memory", "memory"], "empty"),
        (["ask", "Who?", "--memory", "none"], "holds no memory"),
        (["chat", "--memory", "none"], "holds no memory"),
        ([*ASK, "--temperature", "inf"], "temperature"),
        ([*CHAT, "--name", "a/b"], "letters, digits"),
        ([*CHAT, "--new", "--embedder", "."], "cannot load the embedder"),
    ],
)
def test_mistakes(run, refused, arguments, phrase):
    Path("memory/chat-default.json").write_text('{"format_version": 1, "messages": []}')
    refused(arguments, phrase)
