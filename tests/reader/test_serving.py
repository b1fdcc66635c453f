"""`fastweights serve --memory`, through the official client and through raw HTTP, on 127.0.0.1."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import cache
from threading import Event, Thread

import openai
import pytest
from stores import bag_of_words, save_embedder
from tiny_models import TOKENIZER, save_tiny, tiny

import fastweights as fw
from fastweights.agents.serve.access import listen
from fastweights.agents.serve.server import Server
from fastweights.reader.serving.backend import FolderBackend
from fastweights.reader.serving.following import FollowingReader

TEXTS = {"ferry.txt": "The ferry leaves at noon.", "vault.txt": "The vault code is 7291."}
FERRY, VAULT = "The ferry leaves when?", "The vault code is what?"
ROUTE = "/v1/chat/completions"


@cache
def model():
    return tiny(max_position_embeddings=256, num_hidden_layers=1)


def open_memory(folder, **options):
    return fw.Reader.open(folder, model(), tokenizer=TOKENIZER, embedder=bag_of_words, **options)


def make_memory(folder, texts=TEXTS, window=256):
    with open_memory(folder, window=window, probe="Some words.", probe_margin=float("inf")) as reader:
        for source, text in texts.items():
            reader.read(text, source=source)
    return folder


def user(content):
    return [{"role": "user", "content": content}]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Running:
    """A server in a thread. `calls` has the arguments and the pieces of each call of `Reader.chat`."""

    def __init__(self, port, server, key):
        self.port, self.server, self.calls = port, server, []
        self.paused, self.resumed = Event(), Event()
        self.resumed.set()
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0
        )

    def ask(self, messages=FERRY, **options):
        messages = user(messages) if isinstance(messages, str) else messages
        options = {"model": "tiny", "max_tokens": 12} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30))

    def send(self, connection, body=None, route=ROUTE, method="POST", **headers):
        body = json.dumps({"messages": user(FERRY)} | (body or {})) if isinstance(body, dict | None) else body
        connection.request(method, route, body, {"Content-Type": "application/json"} | headers)

    def raw(self, *arguments, **options):
        with self.connect() as connection:
            self.send(connection, *arguments, **options)
            response = connection.getresponse()
            return response.status, response.read().decode()

    @contextmanager
    def pausing(self):
        """Holds the model after an answer's first piece."""
        self.resumed.clear()
        try:
            yield
        finally:
            self.resumed.set()
            self.paused.clear()


@contextmanager
def running(folder, key=None, queue=4):
    real_chat = fw.Reader.chat

    def chat(reader, messages, on_text, **options):
        def watched(piece):
            on_text(piece)
            pieces.append(piece)
            if not served.resumed.is_set():
                served.paused.set()
                assert served.resumed.wait(30)

        served.calls.append((messages, options, pieces := []))
        return real_chat(reader, messages, on_text=watched, **options)

    with ExitStack() as stack:
        listening = stack.enter_context(listen("127.0.0.1", 0, bool(key)))
        reader = stack.enter_context(closing(FollowingReader(open_memory(folder, read_only=True))))
        server = Server(FolderBackend(reader, "tiny", queue), {key: "default"} if key else {})
        served = Running(listening.getsockname()[1], server, key)
        stack.enter_context(served.client)
        # Only this server's readers are watched.
        real_method = reader.chat

        def follow(*arguments, **options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(fw.Reader, "chat", chat)
                return real_method(*arguments, **options)

        reader.chat = follow
        (thread := Thread(target=server.run, args=([listening],))).start()
        try:
            yield served
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_memory(tmp_path_factory.mktemp("memory"))


@pytest.fixture(scope="module")
def shared(folder):
    with running(folder) as served:
        yield served


@pytest.fixture
def served(shared):
    until(lambda: not shared.server.backend.admitted)
    shared.calls.clear()
    return shared


@pytest.fixture(scope="module")
def reader(folder):
    with open_memory(folder, read_only=True) as opened:
        yield opened


def code(response):
    status, body = response
    error = json.loads(body)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["code"]


# Answers.


def test_an_answer_is_the_readers(served, reader):
    expected, completion = reader.chat(FERRY, max_new_tokens=12), served.ask()
    (choice,) = type(completion).model_validate(completion.to_dict()).choices
    assert expected.text and (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert completion.sources == list(map(asdict, expected.sources))
    assert completion.sources[0]["source"] == "ferry.txt"
    usage, prompt = completion.usage, expected.prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 12, prompt + 12)


def test_a_stream_is_the_same_answer(served):
    whole = served.ask()
    first, *pieces, last, usage = chunks = list(
        served.ask(stream=True, stream_options={"include_usage": True})
    )
    assert first.choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert len(pieces) > 1
    assert "".join(piece.choices[0].delta.content for piece in pieces) == whole.choices[0].message.content
    assert (last.choices[0].finish_reason, last.sources) == ("length", whole.sources)
    assert (usage.choices, usage.usage, last.usage) == ([], whole.usage, None)
    status, events = served.raw({"stream": True, "max_tokens": 2})
    assert status == 200 and events.endswith("\n\ndata: [DONE]\n\n") and "usage" not in events


def test_an_empty_answer_streams_too(served):
    start = served.ask().choices[0].message.content[0]
    first, last = served.ask(stream=True, stop=start)
    assert (first.choices[0].delta.content, last.choices[0].finish_reason) == ("", "stop")


def test_options_and_roles_reach_the_reader(served):
    options = dict(
        temperature=0.7, top_p=0.9, seed=-3, presence_penalty=1, frequency_penalty=-0.5, stop=["q"]
    )
    parts = [{"type": "text", "text": text} for text in ("Be", "brief.")]
    echoed = served.ask().choices[0].message.model_dump() | {"content": "Hi.", "annotations": []}
    messages = [{"role": "developer", "content": parts}, *user("Hello"), echoed, *user(FERRY)]
    served.ask(messages, max_tokens=None, max_completion_tokens=3, extra_body={"min_score": 0.1}, **options)
    assert served.calls[1][:2] == (
        [
            {"role": "system", "content": "Be\nbrief."},
            *user("Hello"),
            {"role": "assistant", "content": "Hi."},
            *user(FERRY),
        ],
        options | {"max_new_tokens": 3, "min_score": 0.1},
    )


def test_defaults_that_ask_for_nothing_are_accepted(served):
    defaults = dict(n=1, logprobs=False, logit_bias={}, tools=[], tool_choice="auto", user="ada", store=False)
    defaults |= dict(response_format={"type": "text"}, stop=None, seed=None, modalities=["text"])
    assert served.ask(**defaults).choices == served.ask().choices


def test_an_agents_request_is_answered_in_words(served):
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    used = [
        {"role": "assistant", "content": None, "tool_calls": [call], "name": "guide"},
        {"role": "tool", "tool_call_id": "1", "content": "11:00"},
    ]
    said = {"role": "assistant", "content": "Eleven."}
    asked = {"role": "user", "content": [{"type": "text", "text": FERRY, "id": "a"}], "name": "ada"}
    for ending in ([], used):
        messages = [*user("Time?"), *used, said | {"reasoning_content": "Hm."}, asked, *ending]
        assert served.ask(messages, tools=tools, metadata={"step": 1}).choices[0].message.content
        assert served.calls[-1][0] == [*user("Time?"), said, *user(FERRY)]


def test_the_models_routes(served):
    assert [each.id for each in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").object == "model"
    for call in (lambda: served.client.models.retrieve("gpt-4"), lambda: served.ask(model="gpt-4")):
        with pytest.raises(openai.NotFoundError, match="use 'tiny'") as caught:
            call()
        assert caught.value.code == "model_not_found"


# Refusals.


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
            "tool_choice",
        ),
        ({"response_format": {"type": "json_object"}}, "response_format.type"),
        ({"store": True}, "store"),
        ({"name": "default"}, "name"),  # It would open a saved chat.
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 5}, "max_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "1"}]}, "messages[0].role"),
        ({"messages": [{"role": "tool", "content": "1"}]}, None),
        ({"messages": user(None)}, None),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0].type"),
        ({"messages": [{"role": "assistant", "content": "A"}], "stream": True}, None),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(served, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        served.ask(extra_body=fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (dict(body="{"), (400, "invalid_json")),
        (dict(body=b'"\xff"'), (400, "invalid_json")),
        (dict(body="[" * 100_000), (400, "invalid_json")),
        (dict(body={"messages": user("\ud800")}), (400, "invalid_json")),
        (dict(body="[]"), (400, "invalid_value")),
        (dict(body={"temperature": float("nan")}), (400, "invalid_value")),
        (dict(route="/v1/embeddings"), (404, "unknown_route")),
        (dict(method="GET"), (405, "unknown_route")),
        ({"Content-Type": "text/plain"}, (415, "unsupported_media_type")),
        (dict(Origin="https://page.example"), (403, "forbidden_origin")),
        (dict(Origin="null"), (403, "forbidden_origin")),
        (dict(Host="page.example:8000"), (403, "forbidden_host")),
        (dict(Host="127.0.0.1.page.example", route="/v1/models", method="GET"), (403, "forbidden_host")),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(served, request_, expected):
    assert code(served.raw(**request_)) == expected and not served.calls


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "[::1]:8000"])
def test_loopback_has_several_names(served, host):
    assert served.raw(route="/v1/models", method="GET", Host=host)[0] == 200


@pytest.mark.parametrize("late", [False, True], ids=["with the head", "after the refusal"])
def test_a_refused_request_with_a_malformed_body_gets_one_answer_and_no_traceback(served, caplog, late):
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", served.port), timeout=30) as client:
        client.sendall(head if late else head + b"no size\r\n")
        answer = client.recv(1)
        if late:
            client.sendall(b"no size\r\n")
        answer += b"".join(iter(lambda: client.recv(1000), b""))
    until(lambda: not served.server.server_state.tasks)
    assert answer.startswith(b"HTTP/1.1 415" if late else b"HTTP/1.1 400") and answer.count(b"HTTP/1.1") == 1
    assert not [record for record in caplog.records if record.exc_info]


def test_a_key(folder):
    with running(folder, key="s3cret") as served:
        assert served.ask(extra_headers={"Host": "proxy.example"}).sources
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="s3cre").models.list()
        for headers in ({}, {"Authorization": "Basic s3cret"}, {"Authorization": "Bearer s3crét"}):
            assert code(served.raw(**headers)) == (401, "invalid_api_key")


def test_oversized_requests_are_refused_while_the_model_is_busy(served, monkeypatch):
    with served.pausing(), served.ask(stream=True):
        # Neither body is ever finished.
        chunk = b"%x\r\n" % (FolderBackend.largest_body + 1) + b" " * (FolderBackend.largest_body + 1)
        for body, headers in (
            (b"", {"Content-Length": "5000000000"}),
            (chunk, {"Transfer-Encoding": "chunked"}),
        ):
            assert code(served.raw(body, **headers)) == (413, "request_too_large")
        with pytest.raises(openai.APIStatusError, match="413"):
            served.ask("word " * 1_000_000)
        long_system = [{"role": "system", "content": "word " * 60}, *user(FERRY)]
        for messages in (user("word " * 60), long_system, user("word " * 30_000) + user(FERRY)):
            assert code(served.raw({"messages": messages})) == (400, "context_length_exceeded")
        monkeypatch.setattr("fastweights.agents.serve.server.BODY_SECONDS", 0.01)
        assert code(served.raw(b"{", **{"Content-Length": "9"})) == (408, "request_timeout")


def test_a_failure_is_printed_and_the_server_goes_on(served, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(
            "fastweights.agents.assistant.local.LocalModel.reply", lambda *_, **__: {}["/secret/path"]
        )
        status, body = served.raw()
    assert status == 500 and "secret" not in body and "/secret/path" in capsys.readouterr().err
    assert served.ask().sources


# Several clients.


def test_clients_do_not_see_each_others_chats(served, reader, folder):
    question = user("My parrot is called what?")
    chats = [user(f"My parrot is called {name}.") + question for name in ("Ada", "Bo", "Cy")] + [question]
    sampling = dict(temperature=1, seed=1)
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda chat: served.ask(chat, **sampling), chats))
    for chat, answer in zip(chats, answers, strict=True):
        assert answer.choices[0].message.content == reader.chat(chat, max_new_tokens=12, **sampling).text
        said = [source["text"] for source in answer.sources if source["source"] == "chat"]
        assert said == [each["content"] for each in chat[:-1]]
    assert not any(b"parrot" in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_answer(served, stream):
    with served.pausing():
        with served.connect() as connection:
            served.send(connection, {"stream": stream, "max_tokens": 12})
            assert served.paused.wait(30)
        until(lambda: not served.server.backend.admitted)
    served.ask()
    abandoned, whole = (pieces for *_, pieces in served.calls)
    assert len(abandoned) == 1 < len(whole)


def test_the_queue_is_bounded_and_those_who_leave_free_their_places(served):
    with served.pausing(), served.ask(stream=True), ExitStack() as waiting:
        for _ in range(4):
            served.send(waiting.enter_context(served.connect()))
        until(lambda: served.server.backend.admitted == 5)
        with pytest.raises(openai.RateLimitError):
            served.ask()
        waiting.close()
        until(lambda: served.server.backend.admitted == 1)
    assert served.ask().sources and len(served.calls) == 2


# A folder that changes.


def forget_the_vault(folder):
    with open_memory(folder) as writer:
        writer.forget("vault.txt")


def test_it_follows_reads_and_forgets(tmp_path):
    with running(make_memory(tmp_path, {"ferry.txt": TEXTS["ferry.txt"]})) as served:
        assert not served.ask(VAULT).sources
        with served.pausing(), open_memory(tmp_path) as writer:
            stream = served.ask(stream=True)
            writer.read(TEXTS["vault.txt"], source="vault.txt")
        assert list(stream)[-1].sources  # One more text does not disturb an answer.
        assert served.ask(VAULT).sources[0]["text"] == TEXTS["vault.txt"]
        forget_the_vault(tmp_path)
        assert not served.ask(VAULT).sources and served.ask(FERRY).sources


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_that_is_forgotten_during_an_answer_is_not_served(tmp_path, stream):
    with running(make_memory(tmp_path)) as served, served.connect() as connection:
        with served.pausing():
            served.send(connection, {"messages": user(VAULT), "stream": stream})
            assert served.paused.wait(30)
            forget_the_vault(tmp_path)
        body = connection.getresponse().read().decode()
    said = re.sub(r"chatcmpl-\w+|\d{10}", "", body)  # The random id and the time may have any digits.
    assert "7291" not in said and len(served.calls[0][2]) == 1
    assert "memory_changed" in body if stream else json.loads(body)["sources"] == []


def test_a_folder_that_is_damaged_removed_and_made_again(tmp_path, capsys):
    with running(folder := make_memory(tmp_path / "memory")) as served:
        (folder / "text-000001.txt").write_text("Edited")
        os.utime(folder / "log.jsonl", (1, 1))  # Until the log changes, the checked passages serve.
        assert code(response := served.raw()) == (503, "memory_unavailable") and "txt" not in response[1]
        shutil.rmtree(folder)
        assert code(served.raw()) == (503, "memory_unavailable")
        make_memory(folder, window=128)
        assert code(served.raw()) == (503, "memory_unavailable")
        assert "restart the server" in capsys.readouterr().err
        shutil.rmtree(folder)
        make_memory(folder, {"new.txt": "The ferry leaves at six.", "other.txt": "Owls hunt."})
        assert served.ask().sources[0]["source"] == "new.txt"


# The command.


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_a_key(host, refused, monkeypatch):
    monkeypatch.setenv("FASTWEIGHTS_API_KEY", "")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    refused(["serve", "--memory", "absent", "--host", host], "needs a key", "FASTWEIGHTS_API_KEY")
    refused(["serve", "--memory", "absent", "--host", host, "--api-key", ""], "the key is empty")


def test_a_key_allows_another_address(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda address, family: (address, family))
    assert listen("::", 80, has_keys=True) == (("::", 80), socket.AF_INET6)


def test_mistakes_at_the_start(served, refused, monkeypatch):
    refused(["serve", "--memory", "absent", "--port", str(served.port)], f"port {served.port} is in use")
    refused(["serve", "--memory", "absent", "--port", "0"], "holds no memory")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    refused(["serve", "--memory", "absent", "--port", "0"], "fastweights[serve]")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_the_command_serves_the_manuals_example_until_ctrl_c(tmp_path, pytestconfig):
    tiny(max_position_embeddings=256).save_pretrained(base := save_tiny(tmp_path / "model"))
    with fw.Reader.open(tmp_path / "memory", base, window=256, probe_margin=float("inf")) as reader:
        reader.read("When does the ferry leave? At noon.", source="ferry.txt")
    options = [
        "--memory",
        tmp_path / "memory",
        "--port",
        "0",
        "--embedder",
        save_embedder(tmp_path / "embedder"),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "fastweights", "serve", *options],
        env=os.environ | {"FASTWEIGHTS_API_KEY": "s3cret"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        try:
            port = re.search(r"127\.0\.0\.1:(\d+)/v1", process.stdout.readline())[1]
            manual = (pytestconfig.rootpath / "docs/ask.md").read_text("utf-8")
            example = re.findall(r"^```py\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)[-1].replace(
                "8000", port
            )
            with pytest.raises(openai.AuthenticationError):
                exec(example, {})
            exec(example.replace('"none"', '"s3cret"'), names := {})
            assert names["completion"].sources[0]["source"] == "ferry.txt"
            with socket.create_connection(("127.0.0.1", int(port))) as stalled:
                head = "Host: localhost\r\nAuthorization: Bearer s3cret\r\nContent-Type: application/json"
                stalled.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\nContent-Length: 9\r\n\r\n".encode())
                names["client"].models.list()
                process.send_signal(signal.SIGINT)
                assert process.communicate(timeout=20) == ("", "") and process.returncode == 0
        finally:
            process.kill()


def test_stopping_ends_the_answers_under_way(folder):
    with running(folder) as served, served.connect() as waiting:
        with served.pausing():
            stream = served.ask(stream=True)
            served.send(waiting)
            until(lambda: served.server.backend.admitted == 2)
            served.server.backend.stop()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert waiting.getresponse().status == 503 and len(served.calls) == 1
