"""`fastweights eval`, on our checkpoints and on other transformers models."""

import math
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import FORMATS, TEXT, make_model, perturb, read_json, write_babi

import fastweights as fw
from fastweights.cli import main
from fastweights.lab.evals.perplexity import mean_loss
from fastweights.lab.evals.recall import Score
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.pretrained.context import CachedContext

SIZES = dict(vocab_size=257, hidden_size=16, num_hidden_layers=1)
ATTENTION = dict(SIZES, num_attention_heads=2, intermediate_size=16)
OTHERS = {
    "llama": transformers.LlamaConfig(**ATTENTION, max_position_embeddings=4096),
    "gpt2": transformers.GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, n_positions=256),
    "mamba": transformers.MambaConfig(**SIZES),
    "jamba": transformers.JambaConfig(
        **dict(ATTENTION, num_hidden_layers=2),
        num_key_value_heads=2,
        attn_layer_period=2,
        attn_layer_offset=1,
        num_experts=1,
    ),
    "bert": transformers.BertConfig(**ATTENTION),
}
OURS = ["mag", "mac", "hope", "full"]
SHORT = TEXT[:700]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("models"), {}
    for name in (*OURS, *OTHERS):
        torch.manual_seed(0)
        if name in OURS:
            model = make_model(sizes=dict(window_size=64), variant=name, vocab_size=257, chunk_size=32)
        else:
            model = perturb(transformers.AutoModelForCausalLM.from_config(OTHERS[name])).eval()
        model.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
        found[name] = str(folder / name), model.requires_grad_(False)
    return found


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(SHORT, "utf-8")


def evaluate(task, *arguments):
    assert main(["eval", task, *arguments]) == 0
    assert Path(f"runs/eval/{task}.png").read_bytes().startswith(b"\x89PNG")
    return read_json(Path(f"runs/eval/{task}.json"))


def losses(model, text):
    ids = torch.tensor([[256, *text.encode()]])
    return F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")


@pytest.mark.parametrize("name", [*OURS, "llama", "mamba", "jamba"])
def test_streamed_perplexity_is_that_of_one_pass_over_each_document(models, name):
    folder, model = models[name]
    Path("b.jsonl").write_text('{"text": "Zoë"}', "utf-8")
    result, first, second = (
        evaluate("perplexity", folder, "a.txt", "b.jsonl"),
        losses(model, SHORT),
        losses(model, "Zoë"),
    )
    mean = torch.cat([first, second]).mean().item()
    assert (result["tokens"], result["documents"]) == (len(first) + 4, 2)
    assert (result["perplexity"], result["bits_per_byte"]) == pytest.approx(
        (math.exp(mean), mean / math.log(2)), rel=1e-4
    )
    bands = {
        128: torch.cat([first[:128], second]),
        256: first[128:256],
        512: first[256:512],
        1024: first[512:],
    }
    expected = {below: band.mean().item() for below, band in bands.items()}
    assert {band["below"]: band["loss"] for band in result["by_position"]} == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("name", ["mag", "llama"])
def test_the_same_tokens_are_scored_with_a_short_past(models, name, capsys):
    (folder, model), text = models[name], "".join(filter(str.isascii, TEXT))[:430]
    Path("a.txt").write_text(text)
    result = evaluate("perplexity", folder, "a.txt", "--short-past", "200")
    later = [losses(model, text[start - 100 : start + 100])[100:] for start in (200, 300, 400)]
    stream, short = losses(model, text), torch.cat([losses(model, text[:200]), *later])
    assert result["short_past"]["loss"] == pytest.approx(short.mean().item(), rel=1e-5)
    gains = [1 - (stream - short)[a:b].mean().exp().item() for a, b in ((0, 128), (128, 256), (256, 430))]
    assert [band["short_past"]["gain"] for band in result["by_position"]] == pytest.approx(gains, abs=1e-5)
    assert abs(gains[2]) > 1e-4 and "With only the last 100 to 200 tokens" in capsys.readouterr().out


def test_a_short_past_is_skipped_or_refused_where_it_is_no_shorter(models, capsys):
    assert evaluate("perplexity", models["gpt2"][0], "a.txt")["short_past"] is None
    assert evaluate("perplexity", models["mag"][0], "a.txt", "--short-past", "0")["short_past"] is None
    for size, message in (("256", "sees at most 256"), ("7", "an even number"), ("-2", "an even number")):
        assert main(["eval", "perplexity", models["gpt2"][0], "a.txt", "--short-past", size])
        assert message in capsys.readouterr().err


def test_perplexity_without_writes_and_of_a_start(models):
    folder, model = models["mag"]
    result = evaluate("perplexity", folder, "a.txt", "--no-writes", "--max-tokens", "300")
    with fw.writes_disabled(model):
        assert result["loss"] == pytest.approx(losses(model, SHORT)[:300].mean().item(), rel=1e-5)
    assert result["loss"] != pytest.approx(losses(model, SHORT)[:300].mean().item(), rel=1e-4)
    assert result["model"]["writes"] is False


@pytest.mark.slow
def test_no_result_is_lost_to_a_later_one(models):
    Path("b.txt").write_text(SHORT[::-1], "utf-8")
    options = ["", "--no-writes", "--max-tokens 99", "--window 128", "--dtype bfloat16", "b.txt"]
    results = [evaluate("perplexity", models["mag"][0], "a.txt", *each.split()) for each in options]
    assert len({result["loss"] for result in results}) == len(options)
    names = [*(f"perplexity-{number}" for number in range(1, 6)), "perplexity"]
    assert [read_json(Path(f"runs/eval/{name}.json")) for name in names] == results
    # A result that is repeated, or is kept already, makes no more files.
    evaluate("perplexity", models["mag"][0], "a.txt", "b.txt")
    assert len({file.read_bytes() for file in Path("runs/eval").iterdir()}) == 2 * len(options)
    for each in ("", "--no-writes", ""):
        evaluate("perplexity", models["mag"][0], "a.txt", *each.split())
    assert len(list(Path("runs/eval").iterdir())) == 2 * (len(options) + 1)


def test_an_earlier_page_is_kept_with_its_result(models):
    evaluate("surprise", models["mag"][0], "a.txt", "--layer", "0")
    first = Path("runs/eval/surprise.html").read_bytes()
    evaluate("surprise", models["mag"][0], "a.txt", "--layer", "1")
    assert (
        Path("runs/eval/surprise-1.html").read_bytes()
        == first
        != Path("runs/eval/surprise.html").read_bytes()
    )


@pytest.mark.parametrize("name", ["gpt2", "mag", "mamba"])
def test_a_window_slides_by_halves(models, name):
    model, ids = models[name][1], torch.randint(256, (2, 230))
    stream = CachedContext(model, window=128)
    for start in range(0, 230, 64):
        piece = ids[:, start : start + 64]
        seen = ids[:, max(0, start + (piece.shape[1] - 128 if name == "mamba" else -64)) : start + 64]
        expected = model(seen).logits[:, -piece.shape[1] :]
        torch.testing.assert_close(stream.read(piece, piece.shape[1]), expected, rtol=1e-3, atol=1e-4)


def test_a_window_keeps_the_start_token(models):
    model, ids = models["llama"][1], torch.randint(256, (1, 192))
    ids[0, 0], stream = model.config.bos_token_id, CachedContext(model, window=128)
    *_, logits = (stream.read(piece, 1) for piece in ids.split(64, 1))
    torch.testing.assert_close(logits, model(torch.cat([ids[:, :1], ids[:, -127:]], 1)).logits[:, -1:])


@pytest.mark.parametrize("name", ["llama", "gpt2", "mag"])
def test_a_model_with_a_cache_reads_each_token_once(models, name):
    model, sizes = models[name][1], []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, x: sizes.append(x.shape[1])):
        stream = CachedContext(model)
        for keep in (0, 3, 0, 1):
            stream.read(torch.randint(256, (1, 20)), keep)
    assert sizes == [20] * 4


def test_a_model_with_few_positions_reads_a_long_text_and_says_how(models, capsys):
    assert evaluate("perplexity", models["gpt2"][0], "a.txt")["model"]["window"] == 256
    evaluate("needle", models["gpt2"][0], "--lengths", "1K", "--samples", "2", "--haystack", "a.txt")
    assert "saw only the last 256 tokens" in capsys.readouterr().out


def test_the_intervals():
    assert Score("a", 1, [True] * 81 + [False] * 182).interval() == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Score("a", 1, [True] * 20).interval() == pytest.approx((0.8389, 1), abs=1e-4)
    blocks = torch.rand(50, 7, dtype=torch.float64)
    radius = 1.96 * blocks.mean(1).std() / 50**0.5
    assert mean_loss(blocks.sum(1).numpy(), np.full(50, 7))["interval"] == pytest.approx(
        [(blocks.mean() + sign * radius).item() for sign in (-1, 1)], rel=1e-4
    )


def test_depth_bands_follow_the_samples():
    assert Score("a", 1, [False] * 3 + [True] * 7).by_depth() == [0, 0.5, 1, 1, 1]


def test_a_trained_memory_finds_needles_and_scores_chance_with_its_writes_off():
    # This model is from benchmarks/passkey.py. It has never seen Python's help, the default haystack.
    folder = str(FORMATS / "v1/recall")
    options = ["--task", "passkey-text", "--lengths", "512,2K", "--samples", "10", "--seed", "3"]
    on, off = evaluate("needle", folder, *options), evaluate("needle", folder, *options, "--no-writes")
    assert [(s["length"], s["samples"], s["accuracy"]) for s in on["scores"]] == [(512, 10, 1), (2048, 10, 1)]
    assert [s["accuracy"] for s in off["scores"]] == [0, 0]
    assert on["settings"]["seed"] == 3 and on["scores"][0]["interval"] == pytest.approx([0.722, 1], abs=1e-3)


def test_listings_and_a_users_task_are_scored_beside_exact_tasks(models, capsys):
    Path("mine.py").write_text(
        "from fastweights.data import Problem\n"
        "def task(rng, depth):\n"
        "    return Problem([], [], ' Say:', ' yes or no', expected=['yes', 'no'])"
    )
    tasks = ["--task", "number", "--task", "variable-tracking", "--task", "mine.py:task"]
    result = evaluate("needle", models["llama"][0], *tasks, "--lengths", "200", "--samples", "2")
    assert [(s["task"], s.get("found")) for s in result["scores"]] == [
        ("number", None),
        ("variable-tracking", [0, 0]),
        ("mine.py:task", [0, 0]),
    ]
    assert "found" in capsys.readouterr().out
    partly = Score("a", 1, [1.0, 0.75, 0.25, 0.0]).as_json()
    assert (partly["accuracy"], partly["answered"]) == (0.5, "1000")


def test_babilong_reports_every_task_beside_chance(models):
    write_babi(Path("babi"))
    result = evaluate("babilong", models["llama"][0], "--babi", "babi", "--lengths", "200", "--samples", "2")
    assert [(s["task"], s["accuracy"]) for s in result["scores"]] == [(f"qa{n}", 0) for n in range(1, 6)]
    assert result["chance"]["qa3"] == 2 / 3


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.columns, self.inside = set(), [], False
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.columns += [""] * (tag == "p")
        self.inside = tag == "span"

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, data):
        if self.inside:
            self.columns[-1] += data


def test_the_surprise_page_shows_the_trace_and_keeps_text_as_text(models):
    text = '<script>alert("x")</script> &amp; {title} $a^$ <|endoftext|> 鯨 😀\n' + SHORT
    Path("a.txt").write_text(text, "utf-8")
    folder = shutil.copytree(models["mag"][0], "<img src=x> $a^$")
    values = evaluate("surprise", folder, "a.txt", "--layer", "0")["values"]
    page = Page(Path("runs/eval/surprise.html"))
    assert page.columns == [text] * 3 and not page.tags & {"script", "img"}
    trace = models["mag"][1](torch.tensor([[256, *text.encode()]]), output_traces=True).traces[0]
    for name, field in dict(surprise=trace.surprise, rate=trace.lr, forgetting=trace.forgetting).items():
        torch.testing.assert_close(torch.tensor(values[name]), field[0, 1:].mean(-1), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("variant", "series"), [("mag", ["surprise", "rate", "forgetting", "loss"]), ("window", ["loss"])]
)
def test_an_error_memorys_surprise_is_the_loss(variant, series, capsys):
    model = make_model(variant=variant, vocab_size=257, error_memory_size=32).requires_grad_(False)
    model.save_pretrained("errors")
    byte_tokenizer().save_pretrained("errors")
    values = evaluate("surprise", "errors", "a.txt")["values"]
    assert list(values) == series and Page(Path("runs/eval/surprise.html")).columns == [SHORT] * len(series)
    torch.testing.assert_close(torch.tensor(values["loss"]), losses(model, SHORT), rtol=1e-3, atol=1e-4)
    assert "no memory" not in capsys.readouterr().out


def test_a_model_without_memory_is_coloured_by_its_loss(models, capsys):
    values = evaluate("surprise", models["llama"][0], "a.txt", "--max-tokens", "50")["values"]
    torch.testing.assert_close(torch.tensor(values["loss"]), losses(models["llama"][1], SHORT)[:50])
    assert "no memory, so its next-token loss is shown. The first 50 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("perplexity {mag} b.txt", "b.txt does not exist"),
        ("perplexity {mag} blank.txt", "blank.txt is empty"),
        ("perplexity {mag} a.txt --encoding ascii", "a.txt is not ASCII"),
        ("perplexity {mag} a.txt --out a.txt", "a.txt"),
        ("perplexity ./nowhere a.txt", "cannot load ./nowhere"),
        ("perplexity pickled a.txt", "safetensors"),
        ("perplexity {bert} a.txt", "it is not causal"),
        ("perplexity {gpt2} a.txt --window 512", "only 256 positions"),
        ("perplexity {gpt2} a.txt --no-writes", "no memory that writes"),
        ("needle {mag} --task qa1", "choose from passkey"),
        ("needle {mag} --lengths 4,096", "--lengths is '4,096'"),
        ("needle {mag} --lengths 40,1M", "40 tokens is too short"),
        ("needle {mag} --haystack bad/en/qa1_made-up_test.txt", "the haystack has"),
        ("babilong {mag}", "--babi (a public copy of bAbI v1.2 is at https://"),
        ("babilong {mag} --babi .", "no file qa1_*_test.txt; check --babi (a public copy"),
        ("babilong {mag} --babi bad", "line 1: neither a numbered fact nor a question"),
        ("surprise {mag} a.txt --layer 2", "choose --layer from 0, 1"),
    ],
)
def test_bad_input(models, refused, command, phrase):
    Path("blank.txt").write_text(" \n")
    write_babi(Path("bad"), "Ada went to the attic.")
    Path(shutil.copytree(models["gpt2"][0], "pickled"), "model.safetensors").rename(
        "pickled/pytorch_model.bin"
    )
    refused(
        ["eval", *(word.format_map({n: m[0] for n, m in models.items()}) for word in command.split())], phrase
    )
