"""The scripts in benchmarks/ and examples/ still fit the package, and take the commands that are documented.

Most need data sets and hours, so only the quick ones are run to their end.
"""

import argparse
import ast
import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, TEXT
from tiny_models import TOKENIZER, tiny

import fastweights as fw

SCRIPTS = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")])
OPTIONAL = {"fastembed", "titans_pytorch", "triton"}
MANUAL = "\n".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.fixture
def run(monkeypatch):
    """Gives a script's names. With `arguments`, it runs as `python SCRIPT ARGUMENTS` would."""

    def names(script, arguments=None):
        monkeypatch.syspath_prepend(ROOT / script.relative_to(ROOT).parts[0])
        monkeypatch.setattr("sys.argv", [str(script), *(arguments or [])])
        try:
            return runpy.run_path(str(script), run_name=None if arguments is None else "__main__")
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"{error.name} is not installed")

    return names


def misfits(source, names):
    """The uses of the package in `source` that name nothing, or that its signatures refuse."""
    tree = ast.parse(source)
    variables = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    shadowed = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    shadowed |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}

    def named(node):
        if isinstance(node, ast.Name) and node.id not in shadowed:
            return names.get(node.id)
        owner = named(node.value) if isinstance(node, ast.Attribute) else None
        return getattr(owner, node.attr) if inspect.ismodule(owner) or inspect.isclass(owner) else None

    for node in ast.walk(tree):
        try:
            named(node)
            function = named(node.func) if isinstance(node, ast.Call) else None
            if (getattr(function, "__module__", None) or "").startswith("fastweights"):
                places = [each for each in node.args if not isinstance(each, ast.Starred)]
                keywords = {each.arg: None for each in node.keywords if each.arg}
                signature = inspect.signature(function)
                is_whole = len(places) + len(keywords) == len(node.args) + len(node.keywords)
                (signature.bind if is_whole else signature.bind_partial)(*places, **keywords)
        except (AttributeError, TypeError) as error:
            yield f"line {node.lineno}: {error}"


def test_a_misfit_is_found():
    source = "fw.NeuralMemory(8, heads=2)\nfw.NeuralMemory(8, haeds=2)\nfw.Reader.open()\nfw.Raeder"
    found = misfits(source, {"fw": fw})
    assert {each[:6] for each in found} == {"line 2", "line 3", "line 4"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_fits_the_package_and_takes_its_documented_commands(script, run, monkeypatch):
    source = script.read_text("utf-8")
    assert not list(misfits(source, run(script)))
    if not re.search(r"\.parse_(known_)?args\(", source):
        return

    class Parsed(Exception):
        pass

    def stopping(parse):
        def stop(parser, *arguments):
            monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_known)
            parse(parser, *arguments)
            raise Parsed

        return stop

    parse_all, parse_known = argparse.ArgumentParser.parse_args, argparse.ArgumentParser.parse_known_args
    path = script.relative_to(ROOT).as_posix().removesuffix("/__main__.py")
    pattern = rf"python {path}([^`\n]*)"
    commands = set(re.findall(pattern, (source + MANUAL).replace("\\\n", "")))
    assert commands, "the script does not say how to run it"
    for command in commands:
        monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stopping(parse_all))
        monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stopping(parse_known))
        with pytest.raises(Parsed):
            run(script, shlex.split(command, comments=True))


@pytest.mark.slow
def test_the_readers_benchmarks_run(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny(max_position_embeddings=512).save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    experiments = run(ROOT / "benchmarks/experiments.py")
    books = [*experiments["TRAINING_BOOKS"], experiments["VALIDATION_BOOK"], experiments["TEST_BOOK"]]
    for file in ("wikitext2/test", *(f"gutenberg/{name}" for name in books)):
        Path(file).parent.mkdir(exist_ok=True)
        Path(f"{file}.txt").write_text(f"*** START OF A ***\n{TEXT * 3}\n*** END OF A ***", "utf-8")

    def table(script, options):
        run(ROOT / "benchmarks" / script, f". --out out --model model {options}".split())
        return [row.strip("| ").split(" | ") for row in capsys.readouterr().out.splitlines() if "| " in row][
            2:
        ]

    frozen, slots = table("reader.py", "--tokens 600 --dtype float32")
    assert (frozen[1:3], slots[1:3]) == (["frozen", "600"], ["slots", "600"])
    assert float(slots[3]) < float(frozen[3]) / 2  # The text has few words, so the slots predict it well.
    assert [row[0] for row in table("reader_repetition.py", "--readings")] == [
        "A repeated token",
        "Random bytes",
    ]
