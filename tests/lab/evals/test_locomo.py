"""`fastweights eval locomo`, on a made-up conversation and with a tiny embedder."""

from pathlib import Path

from helpers import read_json
from stores import save_embedder, write_locomo

from fastweights.cli import main
from fastweights.lab.evals import locomo
from fastweights.lab.evals.locomo import read_conversations


def test_locomo_is_read_in_order_with_the_questions_that_count(tmp_path):
    (talk,) = read_conversations(write_locomo(tmp_path / "locomo10.json").parent, [])
    assert talk.turns[0].text == "Ada: I adopted a ferret in Oslo." and talk.turns[2].time.day == 10
    assert [set(question.evidence) for question in talk.questions] == [{0}, {0, 2}, {1}]


def test_locomo_counts_only_the_evidence_that_is_kept_and_found(tmp_path, monkeypatch):
    embedder = save_embedder(tmp_path / "embedder")

    def scores(*options):
        data = write_locomo(tmp_path / "data.json")
        assert (
            main(["eval", "locomo", str(data), "--out", str(tmp_path), "--embedder", embedder, *options]) == 0
        )
        return read_json(tmp_path / "locomo.json")["scores"]

    found = scores("--budget", "0")
    assert (found["everything kept"]["recall"], found["gate"]["recall"], found["gate"]["turns_kept"]) == (
        1,
        0,
        0,
    )
    monkeypatch.setattr(locomo, "_TOP", 1)
    found = scores()
    assert found["everything kept"]["by_category"]["1"] == 0.5
    assert found["longest, equal turns"]["turns_kept"] == found["gate"]["turns_kept"]
    assert found["longest, equal bytes"]["bytes_kept"] <= found["gate"]["bytes_kept"]


def test_bad_locomo_data_is_named(refused):
    Path("other.json").write_text('[{"a": 1}]')
    write_locomo(Path("data.json"))
    refused(["eval", "locomo", "."], "is missing", "github.com/snap-research/locomo")
    refused(["eval", "locomo", "other.json"], "not LoCoMo's")
    refused(["eval", "locomo", "data.json", "--conversation", "x"], "choose from talk")
    good = Path("data.json").read_text()
    for old, new, phrase in (
        ('"category": 4', '"category": "4"', "category '4'"),
        ('"Nice!"', "null", "None"),
    ):
        Path("other.json").write_text(good.replace(old, new))
        refused(["eval", "locomo", "other.json"], "not LoCoMo's", phrase)
