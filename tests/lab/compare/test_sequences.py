"""Tasks that are learned in turn: the measures, the methods, the files, and the command."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FORMATS, ROOT
from stores import save_embedder

from fastweights.cli import main
from fastweights.lab.compare.labelled import read_labelled
from fastweights.lab.compare.learners import Head
from fastweights.lab.compare.methods import Replay, Stage, fisher
from fastweights.lab.compare.plot import plot
from fastweights.lab.compare.sequences import Classes, Domains
from fastweights.lab.compare.settings import Entry, Training
from fastweights.lab.compare.trial import Trial
from fastweights.lab.samples.tokenizer import train_tokenizer
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder

SMALL = (
    "compare --out out --set hidden_size=16 --set num_attention_heads=1 --set num_hidden_layers=1 "
    "--steps 2 --batch-tokens 64 --scored-tokens 64 --learning-rates 0.03 --seeds 1"
)
DOMAINS = "--task 'domains files=a.txt,b.txt length=8'"
CLASSES = "--task 'classes files=intents.csv tasks=3'"
EXAMPLES = [(f"{label} {n}", label) for label in "abcdef" for n in range(10 + 10 * (label == "a"))]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("abcd" * 100)
    Path("b.txt").write_text("dcba" * 100)
    Path("intents.csv").write_text("text,label\n" + "".join(f"{x},{y}\n" for x, y in EXAMPLES))


@pytest.fixture
def embedded(monkeypatch):
    """Stands in for an encoder whose vectors share a direction, and show a text's first letter."""
    texts = []

    def embed(batch):
        texts.extend(batch)
        return [np.eye(8)[ord(text[0]) % 8] + 0.5 for text in batch]

    monkeypatch.setattr(Embedder, "of", lambda name: Embedder(name, False, embed, embed))
    return texts


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("fastweights.lab.compare.report.plot", lambda tables: None)
    monkeypatch.setattr(
        "fastweights.lab.compare.report.write_results",
        lambda out, name, content, figure: (out / "compare.json").write_text(json.dumps(content)),
    )


def compare(options):
    assert main(shlex.split(f"{SMALL} {options}")) == 0
    return json.loads(Path("out/compare.json").read_bytes())["tasks"][0]["models"]


def means(rows, level):
    return [row["levels"][level]["mean"] for row in rows]


def test_the_measures_of_a_matrix():
    domains = Domains(
        Entry("", "", {"files": ("a.txt", "b.txt", "a.txt"), "length": 8}), Training(), Path("out")
    )
    matrix = [[8, 8, 8], [2, 6, 7], [3, 1, 5], [5, 3, 3]]
    assert list(domains.measures(matrix, None).values()) == [11 / 3, 2, (3 + 2) / 2, (2 + 3) / 2]
    assert list(domains.measures(matrix[::3], [1, 0, 1]).values()) == [4, None, None, None]
    domains.steps[0], domains.metric = 0, "accuracy"
    assert list(domains.measures(matrix, None).values()) == [11 / 3, 2, -2.5, -3]


def test_a_head_forgets_classes_and_each_baseline_helps(embedded, monkeypatch):
    models = ["head", "head method=ewc strength=0,1e3", "head method=replay ratio=1", "head method=joint"]
    models += ["class-means", "least-squares features=64"]
    options = f"{CLASSES} --steps 20 --seeds 2 " + " ".join(f"--model '{model}'" for model in models)
    plain, ewc, *others = rows = compare(options)
    assert means(rows, "final")[0] < 0.7 and means(others, "final") == [1] * 4
    assert means(rows, "forgetting")[0] > 0.5 and means(others, "forgetting") == [0, None, 0, 0]
    assert ewc["search"][0]["test"] == plain["search"][0]["test"] != ewc["search"][1]["test"]
    assert plain["matrix"][1] == [1, None, None] and len(others[1]["matrix"]) == 2
    assert "| after 3 | 100.0 | 100.0 | 100.0 |" in Path("out/compare.md").read_text("utf-8")

    embedded.clear()
    monkeypatch.delattr(Trial, "run")
    assert compare(options) == rows and len(embedded) == 1  # The one text shows that it is the same encoder.


def test_a_setting_called_seed_is_not_taken_for_the_trials(embedded, no_plot):
    compare(f"{CLASSES} --model 'least-squares features=8 seed=1,2'")
    assert len(list(Path("out/trials").iterdir())) == 2


def test_classes_come_in_another_order_for_each_seed_and_scored_texts_are_not_drawn(embedded):
    classes = Classes(Entry("", "", {"files": "intents.csv", "tasks": 3}), Training(), Path("out"))
    classes.vectors = {part: np.array(examples)[:, 0] for part, examples in classes.examples.items()}

    def drawn(seed, refit, tasks):
        return set(classes.course(None, seed, refit, "cpu").draw(tasks, np.random.default_rng(0), 1000)[0])

    orders = [[{text[0] for text in drawn(seed, False, [task])} for task in range(3)] for seed in (0, 1)]
    assert orders[0] != orders[1] and all(
        sorted(x for task in o for x in task) == list("abcdef") for o in orders
    )
    train, validation, test = map(set, classes.vectors.values())
    assert drawn(0, False, [0, 1, 2]) == train and drawn(0, True, [0, 1, 2]) == train | validation
    assert [len(x) for x in (train, validation, test, train | validation | test)] == [56, 7, 7, 70]


def test_vectors_are_made_again_if_the_encoder_changes():
    def vectors(seed):
        settings = {"files": "intents.csv", "tasks": 2, "encoder": (save_embedder("encoder", seed),) * 2}
        shutil.rmtree("encoder/onnx", ignore_errors=True)
        return Classes(Entry("", "", settings), Training(), Path("out")).vectors["test"]

    first, second = vectors(1), vectors(2)
    assert not np.allclose(first, second, atol=0.01) and np.allclose(np.linalg.norm(second, axis=1), 1)


def stage_of(model, **fields):
    def predict(model, samples):
        return model(torch.tensor(samples[0]).flatten(0, -2)), torch.tensor(samples[1]).flatten()

    defaults = dict(optimizer=None, number=0, is_last=False, rows=8, draw=None, train=None, predict=predict)
    return Stage(model, rng=np.random.default_rng(0), **defaults | fields)


def test_fisher_is_that_of_one_target_however_many_a_row_has():
    head, x = Head(2, 3), np.float32([0.6, 0.8])
    torch.nn.init.normal_(head.output.weight)
    p = head(torch.tensor(x)).softmax(0).detach()
    found = fisher(stage_of(head), (np.tile(x, (600, 5, 1)), np.zeros((600, 5), int)))
    torch.testing.assert_close(
        found, torch.outer(p * (1 - p), 2 * torch.tensor(x) ** 2).flatten(), rtol=0.2, atol=0
    )


def test_replay_keeps_a_few_samples_of_each_task_and_the_size_of_a_batch(monkeypatch):
    replay, batches = Replay(keep=2, ratio=3), []
    monkeypatch.setattr(Stage, "loss", lambda self, samples: batches.append(samples))
    for task in range(3):
        batches.clear()

        def draw(rows, task=task):
            return np.random.default_rng().random(rows), np.full(rows, task)

        replay.learn(stage_of(None, draw=draw, train=lambda loss: list(map(loss, range(100)))))
    inputs, tasks = np.concatenate(batches, 1)
    assert len(tasks) == 800 and 150 < sum(tasks == 2) < 250 and len(set(inputs[tasks < 2])) == 4


def test_a_language_model_forgets_a_domain_and_a_method_of_ones_own_runs(no_plot):
    Path("mine.py").write_text(
        "from fastweights.lab import Method\n"
        "class Stop(Method):\n"
        "    def __init__(self, after=(1, 2)): self.after = after\n"
        "    def learn(self, stage): stage.number < self.after and super().learn(stage)\n"
    )
    methods = [
        "fine-tune",
        "mine.py:Stop",
        "replay ratio=1",
        "ewc strength=1e4 samples=4",
        "dreams strength=3",
        "joint",
    ]
    models = " ".join(f"--model 'window method={method}'" for method in methods)
    plain, own, replay, ewc, dreams, joint = rows = compare(f"{DOMAINS} --steps 15 {models}")
    assert plain["matrix"][1][0] < 1 < 2 < plain["matrix"][2][0] and plain["matrix"][:2] == ewc["matrix"][:2]
    assert max(means([replay, ewc, dreams], "forgetting")) < means(rows, "forgetting")[0] / 2
    assert means([joint], "final")[0] < means(rows, "final")[0]
    assert [x["test"]["forgetting"] for x in own["search"]] == [0, means(rows, "forgetting")[0]]


def test_a_trained_model_goes_on_and_a_stored_sequence_is_reused(no_plot, monkeypatch):
    shutil.copytree(FORMATS / "v1" / "finished", "run")
    options = "--model 'trained folder=run' --task 'domains files=a.txt,b.txt length=8 steps=0,5'"
    (row,) = compare(options)
    before, unchanged, after = row["matrix"]
    assert before == unchanged and after[1] < before[1] and means([row], "learning") == after[1:]
    shutil.rmtree("out")
    shutil.copytree(FORMATS / "v2" / "comparison", "out")
    monkeypatch.delattr(Trial, "run")
    np.testing.assert_allclose(compare(options)[0]["matrix"], row["matrix"], rtol=0.01)


def test_bits_are_per_byte_with_any_tokenizer(monkeypatch):
    domains, tokenizer = (
        Domains(Entry("", "", {"files": ("a.txt", "b.txt"), "length": 4}), Training(), Path("out")),
        train_tokenizer(["ab\ncd\n" * 9], 259),
    )
    monkeypatch.setattr(
        "fastweights.lab.compare.tasks.predictions",
        lambda _, x, y: (torch.zeros(y.size, 4), torch.zeros(y.size).long()),
    )
    # Two bits a token. Only a.txt has "ab" and "cd", which are tokens.
    assert domains.course(tokenizer).scores(0, None, "test") == pytest.approx([1, 2], abs=0.05)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\nHi,a\n"So, ""no""",b\n',
        '\ufeff Category ;TEXT\r\n\r\na;Hi\r\n b ;"So, ""no"""\r\n;\r\n',
        'sep=\t\nid\ttext\tintent\n1\tHi\ta\n2\t"So, ""no"""\tb',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_is_read_however_it_was_saved(content, encoding):
    for name in "xyz":
        Path(f"{name}.csv").write_bytes(content.encode(encoding))
    assert read_labelled("x.csv", "y.csv", "z.csv")[0]["test"] == [("Hi", "a"), ('So, "no"', "b")]


def test_clincs_json_brings_its_parts_and_copies_of_a_text_stay_together():
    parts = {"train": [["x", "a"]], "val": [["y", "a"]], "test": [["z", "a"]], "oos_test": [["w", "oos"]]}
    Path("data.json").write_text(json.dumps(parts, indent=1))
    assert read_labelled("data.json") == (
        {"train": [("x", "a")], "validation": [("y", "a")], "test": [("z", "a")]},
        False,
    )
    Path("data.json").write_text(json.dumps({"train": EXAMPLES * 2}))
    train, validation, test = map(set, read_labelled("data.json")[0].values())
    assert len(train) + len(validation) + len(test) == len(EXAMPLES)


@pytest.mark.parametrize(
    ("options", "table", "phrase"),
    [
        (f"--model mag {CLASSES}", "", "takes least-squares"),
        (f"--model head {DOMAINS}", "", "no other task"),
        ("--model 'mag method=ewc' --task parity", "", "for a sequence"),
        (f"--model 'head method=magic' {CLASSES}", "", "choose from fine-tune"),
        (f"--model 'head method=ewc strength=1,-1' {CLASSES}", "", "strength"),
        (f"--model 'head method=dreams' {CLASSES}", "", "only a language model"),
        (f"--model 'head strength=1' {CLASSES}", "", "strength"),
        (f"--model 'head learning_rates=0' {CLASSES}", "", "above 0"),
        (f"--model 'class-means method=replay' {CLASSES}", "", "takes no steps"),
        (f"--model 'trained folder=nowhere' {DOMAINS}", "", "holds no model"),
        ("--model mag --task 'domains files=a.txt'", "", "two domains"),
        ("--model mag --task 'domains files=a.txt,b.txt steps=1,2,3'", "", "one for each"),
        ("--model mag --task 'domains files=a.txt,b.txt'", "", "in a.txt"),
        ("--model head --task 'classes files=intents.csv'", "", "6 labels for 10"),
        ("--model head --task 'classes files=intents.csv test=intents.csv'", "", "two parts"),
        (f"--model head {CLASSES}", "Hi,a", "no header"),
        (f"--model head {CLASSES}", "text,x,y\nHi,a,b", "label_key"),
        (f"--model head {CLASSES}", "text,label\nSo, no,a", "line 2"),
        (f"--model head {CLASSES}", 'text,label\n"So,a\nHi,b', "quotes"),
        (f"--model head {CLASSES}", "text,label\nHi,a", "needs 3 different texts"),
        (f"--model head {CLASSES}", "text,label\nHi,a\nHo,a\nHo,a\nSo,b", "fewer: 'a', 'b'"),
    ],
)
def test_bad_input_is_refused_before_any_work(refused, embedded, options, table, phrase):
    if table:
        Path("intents.csv").write_text(table)
    refused(shlex.split(f"{SMALL} {options}"), phrase)


@pytest.mark.slow
def test_the_published_recipes_models_run(embedded, no_plot):
    models = tomllib.loads((ROOT / "recipes" / "compare-intents.toml").read_text("utf-8"))["model"]
    # One point of each grid is enough, and least squares needs few features.
    models = [
        re.sub(r"(?<=\d),\S+", "", x).replace("least-squares", "least-squares features=8") for x in models
    ]
    rows = compare(f"{CLASSES} " + " ".join(f"--model {shlex.quote(model)}" for model in models))
    assert len(rows) == 12 and all(final > 0.25 for final in means(rows, "final"))


@pytest.mark.slow
def test_the_manuals_examples_run(embedded):
    page = (ROOT / "docs" / "optimizers.md").read_text("utf-8").replace("\\\n", "")
    (code,) = re.findall("```python\n(# my_method.py.*?)```", page, re.DOTALL)
    Path("my_method.py").write_text(code, "utf-8")
    for name in ("novels", "code"):
        Path(name).write_text("Call me Ishmael. " * 200)
    shutil.copytree(FORMATS / "v1" / "finished", "runs/novels")
    commands = re.findall("^fastweights compare (.*)", page, re.MULTILINE)
    assert len(commands) == 2 and DEFAULT_EMBEDDER in page
    for command in commands:
        assert not any(
            row["diverged"] for row in compare(re.sub(r"--out \S+", "", command).replace("0,500", "0,2"))
        )


def test_the_plot_tells_long_names_apart_and_shows_negative_forgetting():
    score = {"mean": -0.3, "interval": None, "seeds": [-0.3]}
    model = {"levels": dict.fromkeys(Domains.levels, score), "search": [], "matrix": [[0.5, 0.5]] * 3}
    models = [model | {"name": f"trained folder={'runs/' * 15} method={x}"} for x in ("ewc", "dreams")]
    name = "classes files=data/intents.csv tasks=2"
    figure = plot([{"name": name, "metric": Classes.metric, "sequence": ["1", "2"], "models": models}])
    figure.draw_without_rendering()
    scores, _, matrices = (band.axes for band in figure.subfigs)
    titles = [axes.title.get_window_extent() for axes in scores]
    assert all(x.count_overlaps(titles) == 1 for x in titles) and scores[2].get_xlim()[0] < -30
    assert [axes.get_title().split("=")[-1] for axes in matrices[:2]] == ["ewc", "dreams"]


def test_both_spellings_of_an_accent_are_one_label():
    Path("x.csv").write_text("text,label\na,caf\u00e9\nb,cafe\u0301\nc,caf\u00e9", "utf-8")
    assert [label for ((_, label),) in read_labelled("x.csv")[0].values()] == ["caf\u00e9"] * 3
