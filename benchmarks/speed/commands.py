"""The commands, each as a whole process: their start, and then their work beside a bare script's."""

import shlex
import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import LlamaConfig, LlamaForCausalLM

from fastweights.lab.samples.tokenizer import byte_tokenizer
from speed.cases import CHECKPOINTS, Bench, Case, Job, Rivals, Timing

NOVELS = CHECKPOINTS / "titans-novels"
# The least that any program pays to run a model, or to draw a plot.
IMPORTS = {
    "typer": "import typer.rich_utils",
    "matplotlib": "import matplotlib.figure, matplotlib.backends.backend_agg",
    "torch": "import torch",
    "transformers": "from transformers import AutoTokenizer, LlamaForCausalLM",
}
COMPARE = "compare --out {new} --model mag --learning-rates 1e-3 --scored-tokens 1024"
# Each command on its smallest input.
STARTS = {
    "--help": "typer",
    "train {text} --out {new} --steps 1": "transformers",
    "plot {run} --out {new}.png": "matplotlib",
    "levels {run}": "transformers",
    "generate {run} The --tokens 1": "transformers",
    "eval perplexity {run} {text} --out {new}": "transformers",
    "eval needle {run} --lengths 256 --samples 1 --out {new}": "transformers",
    "eval surprise {run} {text} --out {new}": "transformers",
    COMPARE + " --task recall --steps 1 --seeds 1": "transformers",
    "demo --steps 1 --max-length 128 --samples 1 --out {new}": "transformers",
    "convert {llama} {text} --out {new} --window 16 --length 64 --tokens 512 --steps 1": "transformers",
    "bench --lengths 64 --repeats 1 --out {new}": "torch",
}


@cache
def trained(bench: Bench) -> Path:
    shutil.rmtree(folder := bench.out / "run", ignore_errors=True)
    bench.command("train", bench.file(2000), "--out", folder, "--steps", 1)
    return folder


@cache
def tiny_llama(bench: Bench) -> Path:
    sizes = dict(vocab_size=257, hidden_size=64, intermediate_size=64, num_attention_heads=2)
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(folder := bench.out / "llama")
    byte_tokenizer().save_pretrained(folder)
    return folder


def command(bench: Bench, line: str, characters: int = 2000, memory: Path | None = None) -> Job:
    """In `line`, {new} is a path that is free, or else a copy of `memory`."""

    def job() -> Timing:
        with TemporaryDirectory(dir=bench.out) as folder:
            paths = dict(text=bench.file(characters), short=bench.file(1000), novels=NOVELS)
            paths["new"] = Path(folder, "new")
            made = {"run": trained, "llama": tiny_llama}
            paths |= {name: make(bench) for name, make in made.items() if f"{{{name}}}" in line}
            if memory:
                shutil.copytree(memory, paths["new"])
            return bench.command(*(word.format_map(paths) for word in shlex.split(line)))

    return job


def bare(bench: Bench, function: str, *arguments: object) -> Job:
    """A function of `bare`. A callable argument is made when the job runs."""

    def job() -> Timing:
        values = tuple(str(each()) if callable(each) else each for each in arguments)
        start = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); from speed import bare"
        return bench.python("-c", f"{start}; bare.{function}(*{values!r})")

    return job


def cases(bench: Bench) -> Iterator[Case]:
    def case(name: str, text: str, rival: str, ours: Job, theirs: Job, tokens: int = 0, **options) -> Case:
        note: Callable[[float], str] = lambda seconds: f"{tokens / seconds:,.0f} tokens a second"  # noqa: E731
        prepare = partial(Rivals, ours, theirs, note if tokens else None)
        return Case(name, text, rival, prepare, **dict(repeats=1, warm_up=False) | options)

    imports = {name: partial(bench.python, "-c", code) for name, code in IMPORTS.items()}
    ours = partial(bench.python, "-c", "import fastweights as fw; fw.NeuralMemory")
    yield case("start, Python", "fw.NeuralMemory", "importing torch", ours, imports["torch"], warm_up=True)
    for line, library in STARTS.items():
        name = " ".join(line.split()[: 2 if line.startswith("eval") else 1])
        yield case(
            f"start, {name}", "the least", f"importing {library}", command(bench, line), imports[library]
        )

    train = "train {text} --held-out {short} --out {new}"
    for size, steps, rows, length in [("tiny", 100, 8, 256), ("small", 20, 2, 1024)]:
        steps, length = bench.size(steps), bench.size(length)
        line = f"{train} --preset {size} --steps {steps} --batch-size {rows} --length {length}"
        text, ours = f"{size}, {steps} steps of {rows}×{length}", command(bench, line, 10**6)
        for name, rival in {"train": "a bare loop", "train beside Llama": "a bare Llama's loop"}.items():
            theirs = bare(bench, "train", size, steps, rows, length, name != "train")
            yield case(name, text, rival, ours, theirs, steps * rows * length)
    large, small = (command(bench, f"{train} --steps 1", size) for size in (bench.size(200) * 10**6, 10**6))
    yield case("scaling, train", f"{bench.size(200)} MB of text", "1 MB", large, small)
    characters, novels = bench.size(10) * 10**6, str(NOVELS)
    ours = command(bench, f"{train} --steps 1 --tokenizer {{novels}}", characters)
    theirs = bare(bench, "tokenize", novels, partial(bench.file, characters))
    yield case("train, tokenizing", f"{bench.size(10)} MB of text", "the tokenizer alone", ours, theirs)

    characters = bench.size(100_000)
    ours = command(bench, "eval perplexity {novels} {text} --out {new}", characters)
    theirs = bare(bench, "score", novels, partial(bench.file, characters), 3)
    yield case("eval perplexity", f"{characters} characters", "its 3 passes, bare", ours, theirs)
    rows, length = bench.size(20), bench.size(8192)
    ours = command(
        bench, f"eval needle {{run}} --task passkey --lengths {length} --samples {rows} --out {{new}}"
    )
    theirs = bare(bench, "read", partial(trained, bench), rows, length)
    yield case("eval needle", f"{rows}×{length} tokens", "a bare loop", ours, theirs, rows * length)
    steps = bench.size(80)
    for jobs in (1, 2):
        ours = command(bench, f"{COMPARE} --task recall --steps {steps} --seeds 2 --jobs {jobs}")
        theirs = bare(bench, "train", "tiny", 2 * steps, 8, 128)
        yield case("compare", f"2 trials of {steps} steps, --jobs {jobs}", "a bare loop", ours, theirs)
    for tokens in (bench.size(50), bench.size(2000)):
        ours = command(bench, f"generate {{novels}} 'The sea' --tokens {tokens} --temperature 0")
        theirs = bare(bench, "generate", novels, tokens)
        yield case("generate", f"{tokens} tokens", "transformers' generate", ours, theirs, tokens)
