"""The manual's examples run, and the names and links in it exist."""

import doctest
import io
import json
import re
import shlex
import shutil
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
from helpers import SMALL_RUN, TEXT, write_babi
from stores import downloaded, save_embedder, write_locomo
from tiny_models import save_tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.cli import main
from fastweights.models.presets import _PRESETS, _count_parameters, preset
from fastweights.reader.reader import DEFAULT_MODEL
from fastweights.store.embedding import DEFAULT_EMBEDDER

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "fastweights"
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SHORTER = {
    "train": SMALL_RUN[:2] + SMALL_RUN[4:],  # The examples keep their lengths, which their tasks need.
    "base": ["--steps", "2", "--length", "128", "--curriculum", "128", "--set", "window=64"],
    "init-from": SMALL_RUN[:2],
    "convert": ["--window", "16", "--tokens", "256", "--steps", "1", "--joint-steps", "1"],
    "demo": ["--steps", "2", "--max-length", "128", "--samples", "1"],
    "needle": ["--lengths", "200", "--samples", "1"],
    "babilong": ["--lengths", "200", "--samples", "1"],
    "compare": ["--steps", "2", "--seeds", "1", "--learning-rates", "1e-2", "--scored-tokens", "128"],
    "generate": ["--tokens", "5"],
    "bench": ["--lengths", "64", "--width", "64", "--heads", "2", "--repeats", "1"],
}


def read(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder of a model's name comes before the hub, so tiny models stand in for the defaults."""
    monkeypatch.chdir(tmp_path)
    save_tiny(DEFAULT_MODEL)
    save_tiny(f"{DEFAULT_MODEL}-Instruct")
    save_embedder(DEFAULT_EMBEDDER)
    for folder in ("recipes", "examples", "checkpoints"):
        Path(folder).symlink_to(ROOT / folder)


@pytest.fixture
def converted(workplace):
    """Stands in for what `fastweights convert` writes, and for the checkpoint, whose base is not tiny."""
    model = fw.attach_memory(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), window=16)
    Path("checkpoints").unlink()
    for folder in ("runs/titans", "checkpoints/smollm2-135m-titans"):
        fw.save_memory(model, folder)
    Path("checkpoints/titans-novels").symlink_to(ROOT / "checkpoints" / "titans-novels")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in ("guide-research.md", "adapter.md")],
)
@pytest.mark.slow
def test_python_examples(page, converted):
    if "AgentMemory(" in "".join(blocks(page, "python")):  # What these find depends on what the texts mean.
        shutil.rmtree(DEFAULT_EMBEDDER)
        downloaded(DEFAULT_EMBEDDER)
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "commands.md",
        "error-memory.md",
        "training.md",
        "evaluation.md",
        "reader.md",
        "ask.md",
        "guide-pretrained.md",
        "agent-memory.md",
        "guide-agents.md",
    ],
)
@pytest.mark.slow
def test_commands(page, workplace, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello!\n"))  # for `chat`
    run_commands(page)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:this memory runs a token at a time")
def test_the_research_guide(workplace):
    """Its commands name its rule's file, and its Python opens what they made."""
    (rule,) = (block for block in blocks("guide-research.md", "python") if block.startswith("# my_rule.py"))
    assert len(rule.splitlines()) <= 30
    Path("my_rule.py").write_text(rule, "utf-8")
    run_commands("guide-research.md")
    assert "Consolidate" in Path("runs/field/compare.md").read_text("utf-8")
    exec("\n".join(blocks("guide-research.md", "python")), {})


@pytest.mark.slow
def test_the_adapters_page(workplace):
    """Its Python opens what its commands trained."""
    run_commands("adapter.md")
    exec("\n".join(blocks("adapter.md", "python")), {})


def run_commands(page):
    Path("books").mkdir()
    Path("books/whale.txt").write_text(TEXT, "utf-8")
    Path("notes.jsonl").write_text("\n".join(json.dumps({"body": line}) for line in TEXT.splitlines()))
    write_babi(Path("babi"))
    write_locomo(Path("locomo10.json"))
    commands = re.findall(
        r"^fastweights (.*)", "\n".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE
    )
    assert commands
    for command in commands:
        arguments = shlex.split(command, comments=True)
        kind = "base" if re.match("train .*(--base|adapter-)", command) else arguments[arguments[0] == "eval"]
        kind = "init-from" if "--init-from" in arguments else kind
        assert main(arguments + SHORTER.get(kind, [])) == 0, command


@pytest.mark.parametrize(
    "module", [p for p in sorted(SOURCE.rglob("*.py")) if ">>>" in p.read_text("utf-8")], ids=lambda p: p.stem
)
def test_examples_in_docstrings(module, workplace):
    module = import_module(".".join(module.relative_to(SOURCE.parent).with_suffix("").parts))
    failed, tried = doctest.testmod(module, globs={"fw": fw, "torch": torch})
    assert tried and not failed


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^#):]*)#?([^):]*)\)", read(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", ["architecture.md", "paper-titans.md", "paper-nested-learning.md"])
def test_the_equations_point_to_real_functions(page):
    places = re.findall(r"`([\w/]+)\.py`: ((?:`[\w.]+`(?:, )?)+)", read(page))
    assert len(places) > 10
    for file, names in places:
        module = import_module("fastweights." + file.replace("/", "."))
        assert all(
            callable(reduce(getattr, name.split("."), module)) for name in re.findall(r"[\w.]+", names)
        )


@pytest.mark.parametrize("name", _PRESETS)
def test_the_table_of_presets(name):
    c = preset(name)
    sizes = (c.vocab_size, c.hidden_size, c.num_hidden_layers, c.num_attention_heads, c.window_size)
    cells = [f"`{name}`", *(f"{size:,}" for size in sizes), f"{_count_parameters(c) / 1e6:.1f}M"]
    assert " | ".join(cells) in read("models.md")
