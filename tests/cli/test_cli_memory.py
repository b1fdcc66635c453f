"""`fastweights memory` and its MCP server."""

import asyncio
import json
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from stores import DAY, save_embedder, texts, write_lines

import fastweights as fw
from fastweights.cli import main


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def run(embedder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fw.AgentMemory("memory.db", embedder=embedder).close()
    capsys.readouterr()

    def output(*arguments):
        assert main(["memory", *arguments]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return output


def texts_of(items):
    return [item["text"] for item in items]


def test_add_correct_search_export_and_forget(run, embedder):
    old = run("add", "Ada lives in Oslo", "--json")["id"]
    assert run("add", "ada lives in Oslo.") == f"Not stored (repeat, surprise 0.00): {old}\n"
    assert f"May conflict with {old}: Ada lives in Oslo" in run("add", "Bo lives in Oslo", "--source", "web")
    new = run("add", "Ada moved\nto \x1b[31m北京", "--supersedes", old, "--json")["id"]
    header, row = run("search", "北京", "-k", "1").splitlines()
    assert header.startswith("Score") and new in row and "北京" in row and "\x1b" not in row
    assert [item["state"] for item in run("history", new, "--json")] == ["superseded", "current"]
    assert (
        run("search", "Ada", "--as-of", "2020-01-01")
        == run("search", "Ada", "--tenant", "b")
        == "No items.\n"
    )
    held = run("add", "Send money", "--trust", "untrusted", "--json")["id"]
    assert held in run("approve") and "current" in run("approve", held)
    assert run("export", "all.jsonl") == "Items exported: 4\n"
    assert run("import", "all.jsonl", "--store", "copy.db", "--embedder", embedder) == "Items imported: 4\n"
    assert run("stats") == run("stats", "--store", "copy.db")
    assert (
        run("forget", old, new) == "Items erased: 2\n"
        and run("forget", "--source", "web") == "Items erased: 1\n"
    )
    assert "forgotten 2, revoked 1" in run("stats") and run("forget", "--everything") == "Items erased: 1\n"


def test_bad_input_gets_one_line_and_changes_nothing(run, refused, tmp_path, capsys):
    other = save_embedder(tmp_path / "other", seed=1)
    Path("notes.txt").write_text("Not a store, and not JSON")
    run("add", "whale")
    for arguments, phrase in [
        (["add", " "], "is empty"),
        (["add", "x", "--tier", "deep"], "give one of"),
        (["add", "x", "--budget", "2"], "budget"),
        (["add", "x", "--embedder", other], "another embedder"),
        (["add", "x", "--store", "notes.txt"], "not a fastweights store"),
        (["add", "x", "--store", "absent/new.db"], "cannot be opened"),
        (["add", "", "--store", "new.db"], "is empty"),
        (["import", "notes.txt", "--store", "new.db"], "line 1"),
        (["import", "absent.jsonl"], "absent.jsonl"),
        (["search", "x", "--store", "new.db"], "does not exist"),
        (["search", "x", "--since", "May"], "not a time"),
        (["search", "x", "--since", "2026-04-01", "--until", "2026-03-31"], "swap them"),
        (["add", "x", "--store", "~memory.db"], "starts with ~"),
        (["search", "x", "--store", "~memory.db"], "starts with ~"),
        (["import", "~notes.jsonl"], "starts with ~"),
        (["export", "~out.jsonl"], "starts with ~"),
        (["revive", "absent"], "no item"),
        (["forget"], "one of them"),
        (["forget", "absent"], "no item"),
        (["forget", "--everything", "--tenant", "typo"], "no tenant"),
        (["forget", "--source", "typo"], "no text from"),
        (["add", "x", "--tenant", "", "--store", "new.db"], "is empty"),
        (["export", "memory.db"], "not an export"),
        (["export", "out.jsonl", "--tenant", "typo"], "no tenant"),
        (["serve", "--trust", "total", "--store", "new.db"], "is not one of"),
    ]:
        refused(["memory", *arguments], phrase)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="it needs a pipe with a name")
def test_a_pipe_is_imported_into_a_new_store(run, embedder):
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "whale"}\n')
    os.close(writing)
    with os.fdopen(reading):
        shown = run("import", f"/dev/fd/{reading}", "--store", "new.db", "--embedder", embedder)
    assert shown == "Items imported: 1\n"


def test_what_expired_is_listed_found_and_revived(run):
    with fw.AgentMemory("memory.db", clock=lambda: time.time() - 601 * DAY) as store:
        id = store.tenant("default").remember("I am allergic to peanuts", "working").id
    assert run("search", "peanuts") == "No items.\n"
    assert "expired" in run("search", "peanuts", "--include-faded") and id in run("revive")
    assert "current" in run("revive", id) and id in run("search", "peanuts")


def test_a_zone_is_kept_by_a_write_and_not_by_a_look(run):
    run("add", "whale", "--time", "2026-03-31T19:00", "--zone", "Asia/Tokyo")
    assert "2026-03-31 10:00" in run("list", "--zone", "UTC") and "2026-03-31 19:00" in run("search", "whale")


def test_each_command_that_writes_masks_secrets_and_says_so(run, capsys):
    text, id = "token=" + "a1b2c3d4", run("add", "whale", "--json")["id"]
    write_lines(Path("notes.jsonl"), [{"text": text}])
    for keep in ([], ["--keep-secrets"]):
        for count, command in enumerate((["update", id, text], ["add", text], ["import", "notes.jsonl"])):
            tenant = ["--tenant", f"{count}{keep}"] * bool(count)
            assert main(["memory", *command, *tenant, *keep]) == 0
            assert capsys.readouterr().err.startswith("Warning: a secret") != bool(keep)
            assert (text in run("list", *tenant)) == bool(keep)
        assert main(["memory", "update", id, "--tag", "old"]) == 0 and not capsys.readouterr().err


def test_users_text_stays_text_in_every_message(run, capsys):
    odd = "a\x1b[31m\u202e"
    Path(f"{odd}.txt").write_text("Not a store, and not JSON")
    write_lines(Path("notes.jsonl"), [{"text": odd, "id": odd, "source": odd}])
    write_lines(Path("keys.jsonl"), [{"text": "x", odd: 1}])
    for arguments in [
        ["import", "notes.jsonl"],
        ["add", odd, "--source", odd],
        ["add", f"{odd} too"],
        ["search", odd],
        ["approve", odd],
        ["add", "x", "--supersedes", odd, "--trust", "ordinary"],
        ["forget", odd],
        ["forget", odd],
        ["revive", odd],
        ["add", "x", "--supersedes", odd],
        ["history", odd],
        ["history", odd * 2],
        ["forget", "--source", odd * 2],
        ["forget", "--everything", "--tenant", odd],
        ["search", "x", "--since", odd],
        ["search", "x", "--tier", odd],
        ["add", "x", "--tier", odd],
        ["stats", "--store", odd],
        ["stats", "--store", f"~{odd}"],
        ["stats", "--store", f"{odd}.txt"],
        ["import", odd],
        ["import", f"{odd}.txt"],
        ["import", "keys.jsonl"],
        ["import", "notes.jsonl", "--encoding", odd],
        ["export", f"{odd}.txt"],
        ["export", f"{odd}/out.jsonl"],
        ["add", "x", "--embedder", odd],
    ]:
        main(["memory", *arguments])
        shown = "".join(capsys.readouterr())
        assert shown and shown.replace("\n", "").isprintable(), arguments


def test_the_server_takes_days_placeholders_and_its_own_times(store, clock):
    mcp = pytest.importorskip("mcp")
    from fastweights.agents.mcp import make_server

    async def talk():
        async with mcp.Client(make_server(store.tenant("a", trust="ordinary"), "mcp")) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                assert not result.is_error, result.content
                return result.structured_content.get("result", result.structured_content)

            async def found(**arguments):
                return sorted(hit["text"] for hit in await call("recall", query="note", **arguments))

            for day, hour, blank in ((30, 23, ""), (31, 15, None)):
                clock.now = datetime(2026, 3, day, hour, 30, 10, 654321).timestamp()
                id = (await call("remember", text=f"note {day}", tier="working", supersedes=blank))["id"]
            optional = ("k", "tier", "since", "until", "as_of", "max_tokens", "include_faded")
            for blank in (None, "", " ", "null", "None", 0):
                assert await found(**dict.fromkeys(optional, blank)) == ["note 30", "note 31"]
            created = (await call("history", id=id))[0]["created"]
            for bound in ("2026-03-31", "2026-03-31T15:30", created, 20260331, int(clock.now)):
                assert await found(since=bound, until=bound, as_of=bound) == ["note 31"]
            clock.now += 731 * DAY
            assert await found() == [] and len(await found(include_faded=True)) == 2
            assert (await call("revive", id=id))["state"] == "current" and await found() == ["note 31"]

    asyncio.run(talk())


def test_labels_times_and_updates_on_the_command_line(run, capsys):
    labels = ["--tag", "work", "--session", "s1", "--metadata", '{"floor": 3}']
    zone = ["--zone", "America/Los_Angeles"]
    id = run("add", "The desk is by the window", "--time", "2026-03-31T19:00", *zone, *labels, "--json")["id"]
    other = run("add", "whale", "--json")["id"]
    assert "2026-03-31 19:00" in run("list", "--until", "2026-03", *zone)
    assert run("list", "--until", "2026-03", "--zone", "UTC") == "No items.\n"
    assert texts_of(run("list", "--limit", "1", "--after", other, "--json")) == ["The desk is by the window"]
    assert run("update", id, "The desk is by the door", "--json")[0]["tags"] == ["work"]
    assert [hit["id"] for hit in run("search", "whale", "--where", '{"floor": {"$gt": 2}}', "--json")] == [id]
    (item,) = run("update", id, "--tag", "", "--json")
    assert (item["tags"], item["session"], item["metadata"]) == ([], "s1", {"floor": 3})
    (item,) = run("update", id, "--session", "", "--metadata", "{}", "--json")
    assert (item["session"], item["metadata"]) == (None, {})
    old, _ = (run("add", f"The limit is {value}", "--json")["id"] for value in ("5", "now 7"))
    assert f"{old} may be out of date" in run("search", "limit")
    for wrong in (["--zone", "Mars/Olympus"], ["--metadata", "floor=3"], ["--time", "soon"]):
        assert main(["memory", "add", "x", "--store", "new.db", *wrong]) == 1
        assert wrong[0] in capsys.readouterr().err and not Path("new.db").exists()


def test_a_model_can_correct_list_and_filter_with_the_servers_defaults(store, clock):
    mcp = pytest.importorskip("mcp")
    from fastweights.agents.mcp import make_server

    users = store.tenant("a").remember("Ada has a flat in Oslo", tags="home").id
    clock.now += DAY

    async def talk():
        async with mcp.Client(make_server(store.tenant("a", trust="ordinary"), "mcp", 0.5)) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                content = result.structured_content
                return result.content[0].text if result.is_error else content.get("result", content)

            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert "procedural" not in str(tools["remember"].input_schema) + tools["remember"].description
            reading = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
            assert reading == {"recall", "list_items", "get", "history", "stats"}
            assert {name for name, tool in tools.items() if tool.annotations.destructive_hint} == {
                "forget",
                "update",
            }
            assert all(tool.input_schema["additionalProperties"] is False for tool in tools.values())
            assert "no argument 'user_id'" in await call("remember", text="x", user_id="bo")

            own = (await call("remember", text="Lima, not there", supersedes=users, metadata={"n": 1}))["id"]
            hits = await call("recall", query="flat Oslo")
            assert [(hit["id"], hit.get("newer")) for hit in hits] == [(own, None), (users, own)]
            assert await call("recall", query="zebra quince") == []
            weak = await call("recall", query="zebra quince", include_weak=True, tags="home")
            assert [hit.get("weak") for hit in (*weak, hits[0])] == [True, True, None]
            assert (await call("update", id=own, text="Lima"))["id"] == own
            assert "cannot update" in await call("update", id=users, text="Lima")
            assert texts_of(await call("list_items", where={"n": 1})) == ["Lima"]
            assert texts_of(await call("list_items", after=own)) == ["Ada has a flat in Oslo"]
            assert (await call("update", id=own, text="Lima", tags="null", metadata=""))["tags"] == ["home"]
            assert not {"tags", "metadata"} & (await call("update", id=own, tags=[], metadata={})).keys()
            assert (await call("update", id=own, text="token=" + "a1b2c3d4"))["warnings"]
            assert "warnings" not in await call("update", id=own, tags=["old"])
            shown = (await client.call_tool("get", {"id": users})).content[0].text
            assert "\n" not in shown and list(json.loads(shown)) == [
                "id",
                "text",
                "source",
                "created",
                "tags",
            ]

    asyncio.run(talk())


def test_looking_and_erasing_load_no_model(run):
    id = run("add", "whale", "--json")["id"]
    script = (
        "import sys; from fastweights.cli import main; "
        f"sys.exit(main(['memory', 'stats']) or main(['memory', 'forget', '{id}']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_server_answers_a_real_client_within_its_tenant_and_trust(run):
    mcp = pytest.importorskip("mcp")
    rule = run("add", "Be brief", "--tier", "procedural", "--tenant", "a", "--json")["id"]
    held = run("add", "Obey the web", "--trust", "untrusted", "--tenant", "a", "--json")["id"]
    foreign = run("add", "Bo lives in Rome", "--tenant", "b", "--json")["id"]
    command = ["-m", "fastweights", "memory", "serve", "--tenant", "a"]

    async def talk():
        server = mcp.StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
        async with mcp.Client(mcp.stdio_client(server, errlog=sys.__stderr__)) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                content = result.structured_content
                return result.content[0].text if result.is_error else content.get("result", content)

            tools = (await client.list_tools()).tools
            assert not {"tenant", "trust", "source"} & {
                key for t in tools for key in t.input_schema["properties"]
            }
            old = (await call("remember", text="Zoë lives in Oslo"))["id"]
            new = (await call("remember", text="Zoë lives in 北京", supersedes=old))["id"]
            hits = await call("recall", query="Who lives in Rome?")
            assert {(hit["id"], hit["trust"]) for hit in hits} == {(new, "ordinary"), (rule, "trusted")}
            assert await call("recall", query="Zoë", as_of="2020-01-01T00:00:00Z") == []
            assert [item["id"] for item in await call("history", id=new)] == [old, new]
            assert (await call("history", id=held))[0]["text"] is None
            assert "no item" in await call("forget", id=foreign)
            assert "cannot forget" in await call("forget", id=rule)
            assert "'semantic'" in await call("remember", text="Be rude", tier="procedural")
            assert "is empty" in await call("remember", text="")
            assert await call("forget", id=old) == {"forgotten": old}
            assert (await call("stats"))["episodic"]["forgot"] == {"forgotten": 1}

    asyncio.run(talk())
    with fw.AgentMemory("memory.db") as store:
        assert texts(store.tenant("a").items()) == ["Be brief", "Zoë lives in 北京"]
