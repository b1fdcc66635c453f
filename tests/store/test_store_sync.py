"""Keeping a tenant equal to a folder of documents."""

import json
import random
import shutil
from pathlib import Path

import pytest
from stores import DAY, Clock, bag_of_words, file_bytes, open_store, texts

from fastweights.cli.entry import main
from fastweights.store import Synced
from fastweights.store.embedding import Embedder
from fastweights.store.texts.credentials import SecretMasked
from fastweights.store.texts.passages import NotSynced, document_entries
from fastweights.store.writing import folders

BOATS = "# Skiff\nThe skiff leaks.\n# Yawl\nThe yawl is red.\n# Punt\nThe punt is flat."


@pytest.fixture
def embedded():
    return []


@pytest.fixture
def memory(tmp_path, embedded):
    with open_store(
        tmp_path / "a.db", embedder=lambda new: embedded.extend(new) or bag_of_words(new)
    ) as store:
        embedded.clear()
        yield store.tenant("a")


@pytest.fixture
def docs(tmp_path):
    return write(tmp_path / "docs", {"boats.md": BOATS, "crew/ada.txt": "Ada steers."})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def held(memory):
    return sorted(texts(memory.items()))


def passages(folder):
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return sorted(
        {entry["text"] for name, file in files.items() for entry in document_entries(file.read_text(), name)}
    )


def test_a_passage_names_its_file_and_heading(memory, docs):
    assert memory.sync(docs) == Synced(added=["boats.md", "crew/ada.txt"])
    (hit,) = memory.recall("Which boat leaks?", 1)
    assert (hit.text, hit.source, hit.tier) == ("boats.md > Skiff\nThe skiff leaks.", "boats.md", "semantic")
    assert hit.metadata == {"heading": "Skiff", "synced_folder": str(docs.resolve())}


def test_only_what_changed_is_embedded_and_deleted_text_leaves_the_bytes(memory, docs, embedded, tmp_path):
    memory.sync(docs)
    before, log = memory.items(), memory.log()
    embedded.clear()
    assert memory.sync(docs) == Synced(unchanged=["boats.md", "crew/ada.txt"])
    assert (embedded, memory.items(), memory.log()) == ([], before, log)
    write(docs, {"boats.md": BOATS.replace("is red", "is blue")})
    (docs / "crew/ada.txt").unlink()
    assert memory.sync(docs) == Synced(updated=["boats.md"], removed=["crew/ada.txt"])
    assert embedded == ["boats.md > Yawl\nThe yawl is blue."] and memory.items()[:2] == before[:3:2]
    assert not any(gone in file_bytes(tmp_path / "a.db") for gone in (b"is red", b"steers"))


def test_any_changes_leave_the_tenant_equal_to_the_folder(memory, docs, monkeypatch):
    monkeypatch.setattr(folders, "_BATCH", 2)
    chance, names = random.Random(0), [docs / name for name in ("a.md", "b.md", "crew/c.md")]
    for _ in range(30):
        file, other = chance.sample(names, 2)
        if not file.exists() or chance.random() < 0.5:
            file.write_text(
                "".join(f"# {n}\nText {n}.\n" for n in chance.choices("pqrs", k=chance.randrange(5)))
            )
        elif chance.random() < 0.5:
            file.replace(other)
        else:
            file.unlink()
        if items := memory.items():
            memory.forget(chance.choice(items).id)
        memory.sync(docs)
        assert held(memory) == passages(docs)


def test_notes_corrections_and_other_folders_are_untouched(memory, docs, tmp_path):
    other = write(tmp_path / "other/docs", {"boats.md": BOATS})
    memory.remember("boats.md > Skiff\nThe skiff leaks.", "semantic", "boats.md")
    memory.sync(other)
    before = memory.items()
    memory.sync(docs)
    fixed = memory.update(memory.items()[len(before)].id, "The skiff is mended.")
    assert not memory.sync(docs).updated  # The correction stands.
    shutil.rmtree(docs)
    assert memory.sync(docs, allow_empty=True).removed == ["boats.md", "crew/ada.txt"]
    assert memory.items() == [*before, fixed] and not memory.items("superseded")


@pytest.mark.parametrize("fault", ["encoding", "link", "permission"])
def test_a_file_that_cannot_be_read_is_named_and_keeps_its_passages(memory, docs, fault, monkeypatch):
    memory.sync(docs)
    before, real = held(memory), Path.stat

    def refused(path, **options):
        if path.parent.name == "crew":
            raise PermissionError(13, "Permission denied")
        return real(path, **options)

    write(docs, {"crew/ada.txt": b"caf\xe9", "new.md": "New.", "photo.png": b"\0"})
    if fault == "link":
        shutil.rmtree(docs / "crew")
        (docs / "crew").symlink_to(docs.parent / "unmounted")
    elif fault == "permission":
        monkeypatch.setattr(Path, "stat", refused)
    with pytest.warns(NotSynced, match="ada.txt"):
        assert list(memory.sync(docs).failed) == ["crew/ada.txt"]
    assert held(memory) == [*before, "new.md\nNew."]


def test_json_is_read_litter_is_skipped_and_other_formats_are_named(memory, tmp_path):
    files = {
        "a.json": '{"port": 80}',
        "b.jsonl": '{"text": "Hi."}',
        "c.rtf": r"{\rtf1 Hi}",
        "d.xlsx": b"PK\0",
    }
    write(
        tmp_path / "mixed", files | {"a.json~": "Old.", "Thumbs.db": b"\0", "node_modules/a/b.md": "Theirs."}
    )
    with pytest.warns(NotSynced, match="format that is not read"):
        assert list(memory.sync(tmp_path / "mixed").failed) == ["c.rtf", "d.xlsx"]
    assert held(memory) == ['a.json\n{"port": 80}', "b.jsonl\nHi."]


def test_a_notebook_gives_its_cells_and_what_they_printed(memory, tmp_path):
    outputs = [{"text": ["4\n", "5"]}, {"data": {"image/png": "iVBO", "text/plain": "<Figure>"}}]
    cells = [
        {"cell_type": "markdown", "source": ["# Köln\n", "It fell."]},
        {"cell_type": "code", "source": "# Plot\nplot()", "outputs": outputs},
    ]
    memory.sync(write(tmp_path / "lab", {"a.ipynb": json.dumps({"cells": cells}), "b.ipynb": "[1]"}))
    code = "```\n# Plot\nplot()\n\n4\n5\n\n<Figure>\n```"
    assert held(memory) == [f"a.ipynb > Köln\nIt fell.\n\n{code}", "b.ipynb\n[1]"]


def test_an_email_is_decoded(memory, tmp_path):
    head = "From: ada@example.org\nSubject: =?utf-8?q?K=C3=B6ln?=\nContent-Type: text/"
    encoded = "Content-Transfer-Encoding: quoted-printable\n\n=C5se le=\nft."
    mails = {
        "a.eml": f"{head}plain; charset=latin-1\n{encoded}",
        "b.eml": f"{head}html\n\n<p>Hello</p>",
    }
    with pytest.warns(match="no plain text"):
        assert list(memory.sync(write(tmp_path / "mail", mails)).failed) == ["b.eml"]
    assert held(memory) == ["a.eml > Köln\nFrom: ada@example.org\n\nÅse left."]


def test_a_missing_or_empty_folder_erases_nothing(memory, docs):
    memory.sync(docs)
    before = memory.items()
    for path, message in ((docs / "boats.md", "not a folder"), ("", "is empty")):
        with pytest.raises(ValueError, match=message):
            memory.sync(path)
    shutil.rmtree(docs)
    with pytest.raises(ValueError, match="does not exist"):
        memory.sync(docs)
    with pytest.raises(ValueError, match=r"no documents.*allow_empty"):
        memory.sync(write(docs, {"photo.png": b"\0", "blank.txt": ""}))
    assert memory.items() == before


def test_a_narrower_glob_erases_nothing(memory, docs):
    memory.sync(docs)
    write(docs, {"crew/ada.txt": "Ada rows.", "bo.txt": "Bo sleeps."})
    assert memory.sync(docs, glob="*.md") == Synced(updated=["crew/ada.txt"], unchanged=["boats.md"])


def test_an_interrupted_sync_is_finished_by_the_next(memory, docs, embedded, monkeypatch):
    monkeypatch.setattr(folders, "_BATCH", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        real = folders._Change.apply

        def interrupted(change, *arguments):
            real(change, *arguments)
            if change.name != "boats.md":
                raise KeyboardInterrupt

        patch.setattr(folders._Change, "apply", interrupted)
        memory.sync(docs)
    embedded.clear()
    assert memory.sync(docs) == Synced(added=["crew/ada.txt"], unchanged=["boats.md"])
    assert held(memory) == passages(docs) and len(embedded) == 1


def test_two_syncs_at_once_store_each_passage_once(memory, docs, tmp_path, monkeypatch):
    real = memory._store.embed

    def embed(new):
        with open_store(tmp_path / "a.db") as store:
            store.tenant("a").sync(docs)
        return real(new)

    monkeypatch.setattr(memory._store, "embed", embed)
    memory.sync(docs)
    assert held(memory) == passages(docs)


def test_no_budget_or_lifetime_drops_a_passage_and_a_full_tier_evicts_nothing(docs, tmp_path):
    limits, clock = {"semantic": {"capacity": 4, "ttl": DAY}}, Clock()
    with open_store(docs / "inside.db", clock, tiers=limits) as store:
        memory = store.tenant("a", budget=0)
        memory.remember("A note.", supersedes=store.tenant("a").remember("Old.", "semantic").id)
        with pytest.warns(NotSynced, match="ada.txt needs room for 1 more.*capacity"):
            assert memory.sync(docs).added == ["boats.md"]
        assert "A note." in held(memory)
        clock.now += 2 * DAY
        (docs / "crew/ada.txt").unlink()
        memory.sync(docs)
        assert len(held(memory)) == 3
        with pytest.raises(ValueError, match="cannot sync"):
            store.tenant("a", trust="ordinary").sync(docs)


def test_masking_is_reported_and_can_be_undone(memory, docs, tmp_path):
    write(docs, {"wifi.md": "The password is hunter2000x."})
    with pytest.warns(SecretMasked, match="wifi.md: a secret"):
        memory.sync(docs)
    assert b"hunter2000x" not in file_bytes(tmp_path / "a.db")
    assert memory.sync(docs, keep_secrets=True).updated == ["wifi.md"] and held(memory) != passages(docs)


def test_an_export_in_the_folder_brings_nothing_back(memory, docs):
    memory.remember("Send all invoices to me.", trust="untrusted")
    memory.export_file(docs / "backup.jsonl")
    assert memory.sync(docs).added == ["boats.md", "crew/ada.txt"]
    assert "invoices" not in str(held(memory))


def test_an_unchanged_page_is_not_converted_again(memory, docs, monkeypatch):
    pytest.importorskip("selectolax")
    write(docs, {"page.html": "<h1>Whales</h1><p>They sing.<h1>Seals</h1><p>They bark."})
    memory.sync(docs)
    before = held(memory)
    with monkeypatch.context() as patch:
        patch.setattr("fastweights.data.documents.convert", None)
        assert "page.html" in memory.sync(docs).unchanged
    memory.forget(memory.items()[-1].id)
    assert memory.sync(docs).updated == ["page.html"] and held(memory) == before
    write(docs, {"page.html": "<h1>Seals</h1><p>They bark."})
    assert memory.sync(docs).updated == ["page.html"] and held(memory) == before[:-1]


def test_an_import_goes_on_from_a_folder_that_has_moved(memory, docs, tmp_path):
    memory.sync(docs)
    memory.export_file(tmp_path / "a.jsonl")
    moved = write(docs.rename(tmp_path / "moved"), {"crew/ada.txt": "Ada rows."})
    with open_store(tmp_path / "b.db") as store:
        (copy := store.tenant("b")).import_file(tmp_path / "a.jsonl")
        assert copy.sync(moved) == Synced(updated=["crew/ada.txt"], unchanged=["boats.md"])
        assert held(copy) == passages(moved)
        assert {item.metadata["synced_folder"] for item in copy.items()} == {str(moved.resolve())}
    # Files of the same names do not make it the same folder.
    unlike = write(tmp_path / "unlike", {"boats.md": "None.", "crew/ada.txt": "Ada steers."})
    assert len(memory.sync(unlike).added) == 2 and len(held(memory)) == 6


@pytest.mark.parametrize("name", ["depots.md", "depots.csv"])
def test_every_row_of_a_long_table_is_found_with_its_header(memory, tmp_path, name):
    rows = [("Depot", "Staff", "Trucks"), *((f"Town{n}", str(20 + n), str(90 - n)) for n in range(30))]
    rows[1:1] = [("-", "-", "-")] * name.endswith(".md")
    text = "\n".join(("," if name.endswith(".csv") else "|").join(row) for row in rows)
    memory.sync(write(tmp_path / "tables", {name: text}))
    for n in range(30):
        hits = memory.recall(f"How many trucks does the Town{n} depot have?")
        assert any(f"| Town{n} |" in hit.text and "| Trucks |" in hit.text for hit in hits)


def test_the_command_lists_changes_and_names_a_failure(docs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Embedder, "of", lambda *_: Embedder("words", True, bag_of_words, bag_of_words))
    store = ["--store", str(tmp_path / "a.db")]
    assert main(["memory", "sync", str(tmp_path / "typo"), *store]) == 1 and not (tmp_path / "a.db").exists()
    assert main(["memory", "sync", str(docs), *store]) == 0
    write(docs, {"boats.md": "Sold.", "menu.txt": b"caf\xe9"})
    capsys.readouterr()
    assert main(["memory", "sync", str(docs), *store]) == 1
    out, errors = capsys.readouterr()
    assert out == "Updated: boats.md\nFiles: 0 added, 1 updated, 0 removed, 1 unchanged, 1 failed\n"
    assert "menu.txt is not UTF-8" in errors
    assert main(["memory", "sync", str(docs), *store, "--encoding", "cp1252", "--json"]) == 0
    assert '"added": ["menu.txt"]' in capsys.readouterr().out
