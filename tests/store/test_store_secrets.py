"""Keys and passwords are masked before they are stored."""

import pytest
from stores import file_bytes, texts, write_lines

from fastweights.store.texts.credentials import masked

KEY = "sk-proj-" + "Zebra1" * 8
BLOCK = (
    "-----BEGIN RSA " + "PRIVATE KEY-----\n" + ("Zebra1" * 10 + "\n") * 30 + "-----END RSA PRIVATE KEY-----"
)


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("The key is ", KEY, ", for the shop."),
        ("密钥是", KEY, "。"),
        ("OPENAI_API_KEY=", KEY, ""),
        ("", "AKIA" + "X7" * 8, " works"),
        ("Use ", "ghp_" + "b2" * 18, "."),
        ("Post with ", "xoxb-" + "12-34-" + "aB" * 6, ""),
        ("Here: ", BLOCK, "\nKeep it."),
        ("Cut short: ", BLOCK[:92], "\nKeep it."),
        ("Authorization: Bearer ", "a1" * 12, "."),
        ("", "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + ".c-d", " expired"),
        ("postgres://app:", "hun@ter22", "@db.example.com/shop"),
        ("DB_PASSWORD=", "tr0ub4dor!", ""),
        ("export DB_PASSWORD=", "correcthorse", " && run"),
        ("The API key for the weather service is ", "0a" * 16, "."),
        ("My password to example.com: ", "tr0ub4dor", ""),
        ('DB_PASSWORD="', "h0rse1 $battery", '"'),
        ("I changed my wifi password to ", "Blue42sky!", ""),
        ("My password is ", "48291736", "."),
        ("The password was ", "Blue42sky", ", I think."),
        ("My new password's ", "Zq81!kkd", ""),
        ("password: ", "Ab3!xy", ""),
        ("user: ada\npassword: ", "correcthorse", "\nport: 22"),
        ('{"password": "', "letmein", '"}'),
        ("The password is “", "correct horse", "”."),
        ("AccountKey=", "aB1" * 28 + "==", ""),
        ("The bot has ", "123456789:AA" + "b" * 33, "."),
        ('{"password": "', "h0rse battery", '", "user": "ada"}'),
    ],
)
def test_the_whole_secret_goes_and_the_rest_stays(store, before, secret, after):
    result = store.tenant("a").remember(before + secret + after)
    (text,) = texts(store.tenant("a").items())
    mask = text.removeprefix(before).removesuffix(after)
    assert mask.startswith("[masked-") and mask.index("]") == len(mask) - 1 and masked(text) == text
    assert len(result.warnings) == 1 and "was masked" in result.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "The password is in the vault.",
        "postgres://app:$PASSWORD@db.example.com/shop",
        "See task-management-for-busy-people, at commit 8bd0590a77",
        "We want sk-learn-compatible-estimators",
        "Send the password to admin2@example.com",
        "The password was changed in 2024, and I set the password to expire.",
        "password: required",
        "max_token = 4096000",
        "token = sha256(name)",
        "DB_PASSWORD=getenv('X') or API_KEY=settings.key",
        "Token for CI: v2.3.1-beta",
        "API key for prod: us-east-1 account",
        "The secret to good bread is 24-hour proving.",
        "Go to https://example.com:8080/a@b",
    ],
)
def test_other_text_is_left_alone(store, text):
    assert not store.tenant("a").remember(text).warnings and texts(store.tenant("a").items()) == [text]


WRITES = {
    "text": lambda memory, **options: memory.remember(KEY, **options),
    "batch": lambda memory, **options: memory.remember_many([KEY], **options),
    "document": lambda memory, **options: memory.remember_document(BLOCK, **options),
    "message": lambda memory, **options: memory.remember_messages(
        [dict(role="tool", content=BLOCK)], **options
    ),
    "update": lambda memory, **options: memory.update(memory.remember("x").id, KEY, **options),
    "relabel": lambda memory, **options: memory.update(memory.remember("x").id, tags=KEY, **options),
    "metadata": lambda memory, **options: memory.remember("x", metadata={"a": [{"b": KEY}]}, **options),
    "source": lambda memory, **options: memory.remember("x", source=f"example.com/?key={KEY}", **options),
    "named": lambda memory, **options: memory.remember("x", metadata={"db_password": "Zebra1x"}, **options),
}


@pytest.mark.parametrize("way", WRITES)
def test_no_way_of_writing_stores_a_secret_unless_asked(store, tmp_path, way):
    WRITES[way](store.tenant("a"))
    assert b"ebra1" not in file_bytes(tmp_path / "store.db")
    WRITES[way](store.tenant("b"), keep_secrets=True)
    assert b"ebra1" in file_bytes(tmp_path / "store.db")


def test_a_label_that_is_a_key_stays_distinct_and_is_found_by_it(store):
    memory = store.tenant("a")
    ids = [memory.remember("whale", session=KEY + end, tags=KEY).id for end in "12"]
    assert [item.id for item in memory.items(session=KEY + "2", tags=KEY)] == ids[1:] != ids[:1]


def test_a_source_that_has_a_key_is_found_and_revoked_by_it(store):
    memory = store.tenant("a")
    assert all(memory.remember(f"whale {end}", source=KEY + end).warnings for end in "12")
    assert texts(memory.items(source=KEY + "1")) == ["whale 1"] and memory.revoke(KEY + "1") == 1
    assert texts(memory.items()) == ["whale 2"]


def test_plain_lines_are_masked_and_a_backup_is_restored_as_it_is(store, tmp_path):
    file = write_lines(tmp_path / "notes.jsonl", [{"text": KEY, "source": KEY}])
    with pytest.warns(UserWarning, match="was masked"):
        store.tenant("a").import_file(file)
    assert b"ebra1" not in file_bytes(tmp_path / "store.db")
    store.tenant("b").import_file(file, keep_secrets=True)
    store.tenant("b").export_file(tmp_path / "b.jsonl")
    store.tenant("c").import_file(tmp_path / "b.jsonl")
    assert texts(store.tenant("c").items()) == [KEY]
