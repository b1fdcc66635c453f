"""The manual's examples run, and the names and links in it exist."""

import doctest
import io
import json
import re
import shlex
import shutil
from functools import reduce
from importlib import import_module, invalidate_caches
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
from fastweights.reader.frozen_model import DEFAULT_MODEL
from fastweights.store.embedding import DEFAULT_EMBEDDER

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "fastweights"
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SHORTER = {
    "train": SMALL_RUN[:2] + SMALL_RUN[4:],  # The examples keep their lengths, which their tasks need.
    "base": ["--steps", "2", "--length", "128", "--curriculum", "128", "--set", "window=64"],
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


def examples(page):
    """Each block's language and code. Those marked `text` or `py` need a server, data or hours."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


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
def newcomer(workplace, monkeypatch):
    """A folder with the files that the manual tells its reader to have."""
    Path("books").mkdir()
    Path("books/whale.txt").write_text(TEXT, "utf-8")
    Path("notes.jsonl").write_text("\n".join(json.dumps({"body": line}) for line in TEXT.splitlines()))
    write_babi(Path("babi"))
    write_locomo(Path("locomo10.json"))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello!\n"))  # for `chat`
    monkeypatch.syspath_prepend(Path.cwd())
    # The converted checkpoint's base is not tiny, so it needs a stand-in too.
    Path("checkpoints").unlink()
    model = fw.attach_memory(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), window=16)
    fw.save_memory(model, "checkpoints/smollm2-135m-titans")
    Path("checkpoints/titans-novels").symlink_to(ROOT / "checkpoints" / "titans-novels")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:this memory runs a token at a time")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_a_pages_examples_run_in_order(page, newcomer):
    if "AgentMemory(" in read(page):  # What these find depends on what the texts mean.
        shutil.rmtree(DEFAULT_EMBEDDER)
        downloaded(DEFAULT_EMBEDDER)
    names = {}
    for language, code in examples(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, "utf-8")
            invalidate_caches()
        if language == "python":
            exec(code, names)
        for command in re.findall(r"^fastweights (.*)", code.replace("\\\n", ""), re.MULTILINE):
            assert main(shortened(command)) == 0, command


def shortened(command):
    arguments = shlex.split(command, comments=True)
    if "--resume" in arguments:
        return arguments
    kind = "base" if re.match("train .*(--base|adapter-)", command) else arguments[arguments[0] == "eval"]
    return arguments + SHORTER.get(kind, [])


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


@pytest.mark.parametrize("page", ["architecture.md", "papers.md"])
def test_the_equations_point_to_real_functions(page):
    places = re.findall(r"`([\w/]+)\.py`: ((?:`[\w.]+`(?:, )?)+)", read(page))
    assert len(places) > 5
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
