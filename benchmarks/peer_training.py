"""titans-pytorch's MAC beside our models, each trained for the same time on one core, in one loop.

    pip install titans-pytorch==0.5.5
    python benchmarks/peer_training.py DATA --out runs/evidence

The peer gets two set-ups and two rates, and we get one of each. The table has every run. Only
`mag-guided` also trains its gates with the guide loss, as `fastweights train --guide` does.
"""

import json
import math
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from experiments import TRAINING_BOOKS, Experiments, parser, print_table
from titans_pytorch import MemoryAsContextTransformer, MemoryMLP
from torch import nn

import fastweights as fw
from fastweights.lab.samples.haystack import Haystack, Role
from fastweights.lab.samples.tasks import NEEDLES
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.lab.scoring import Scorer
from fastweights.lab.training.batches import guide_loss
from fastweights.lab.training.settings import TrainingSettings

WIDTH, HEADS, WINDOW, TASK = 64, 2, 32, NEEDLES["passkey-text"]
# Blocks, rows and tokens in a row.
SHAPES = {"recall": (1, 12, 160), "books": (2, 8, 256)}
RECALL_LENGTHS, RECALL_SAMPLES, SCORED_BYTES = (160, 2048), 50, 2**16
PEER_RUNS = [(model, rate) for model in ("peer-readme", "peer-script") for rate in (1e-3, 5e-3)]
RUNS = {
    "recall": [
        *((name, 5e-3) for name in ("mag-guided", "mag", "mac")),
        *PEER_RUNS,
        # Its lookahead stops at a chunk's end, so longer chunks lose fewer pairs.
        ("peer-script-long-chunks", 5e-3),
    ],
    "books": [("mag", 5e-3), ("mac", 5e-3), *PEER_RUNS],
}


class Peer(nn.Module):
    """With the defaults of its README, or with the options of its own training script."""

    device = torch.device("cpu")

    def __init__(self, blocks: int, script: bool, lookahead: bool, chunk: int) -> None:
        super().__init__()
        size = WIDTH // HEADS
        memory = dict(dim_head=size, heads=HEADS)
        options = {}
        if script:
            memory |= dict(
                attn_pool_chunks=True,
                qk_rmsnorm=True,
                default_step_transform_max_lr=0.1,
                per_parameter_lr_modulation=True,
                spectral_norm_surprises=True,
                # It has no convolution, so this is its way to tie a token to the next one.
                store_with_lookahead_value=lookahead,
            )
            options = dict(
                neural_memory_model=MemoryMLP(size, depth=2),
                neural_memory_segment_len=chunk,
                neural_memory_batch_size=128,
                neural_mem_weight_residual=True,
                neural_memory_qkv_receives_diff_views=True,
                sliding_window_attn=True,
            )
        self.model = MemoryAsContextTransformer(
            num_tokens=256,
            dim=WIDTH,
            depth=blocks,
            heads=HEADS,
            dim_head=size,
            segment_len=WINDOW,
            num_persist_mem_tokens=4,
            num_longterm_mem_tokens=4,
            neural_memory_kwargs=memory,
            **options,
        )
        for parameter in self.parameters():  # Its heads' weights start as views of one, which AdamW refuses.
            parameter.data = parameter.data.contiguous()

    def forward(self, ids: torch.Tensor, **ignored: object) -> SimpleNamespace:
        return SimpleNamespace(logits=self.model(ids), traces=None)


def make_model(name: str, task: str) -> nn.Module:
    blocks = SHAPES[task][0]
    if name.startswith("peer"):
        return Peer(blocks, "script" in name, lookahead=task == "recall", chunk=32 if "long" in name else 4)
    sizes = dict(hidden_size=WIDTH, num_hidden_layers=blocks, num_attention_heads=HEADS, window_size=WINDOW)
    convolution = 10 if task == "recall" else 4
    config = fw.TitansConfig(variant=name[:3], chunk_size=32, convolution_size=convolution, **sizes)
    return fw.TitansForCausalLM(config)


def train(model: nn.Module, task: str, text: np.ndarray, rate: float, guided: bool, seconds: float) -> int:
    """Returns the steps taken. The clock is the process's own, which other programs do not move."""
    (_, rows, length), rng, haystack = (
        SHAPES[task],
        np.random.default_rng(0),
        Haystack(text, byte_tokenizer()),
    )
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95))
    start, steps = time.process_time(), 0
    while (done := (time.process_time() - start) / seconds) < 1:
        if task == "recall":
            ids, roles = torch.from_numpy(np.stack([haystack.row(TASK, rng, length) for _ in range(rows)], 1))
            targets = ids.masked_fill(roles != Role.ANSWER, -100)
        else:
            places = rng.integers(len(text) - length, size=(rows, 1)) + np.arange(length)
            ids = targets = torch.from_numpy(text[places]).long()
        output = model(ids, output_traces=guided)
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())
        if guided and output.traces:
            loss = loss + TrainingSettings.guide * guide_loss(output.traces, roles) / rows
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate * min(20 * done, 1, 2 * (1 - done))
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps


@torch.no_grad()
def score(model: nn.Module, task: str, text: np.ndarray) -> str:
    if task == "recall":
        scorer = Scorer(model, Haystack(text, byte_tokenizer()), seed=0, rows=5)
        counts = {length: sum(scorer.score(TASK, length, RECALL_SAMPLES)) for length in RECALL_LENGTHS}
        return ", ".join(f"{count}/{RECALL_SAMPLES} at {length}" for length, count in counts.items())
    # Both read the text in windows of the training length.
    _, rows, length = SHAPES[task]
    batches = torch.from_numpy(text[:SCORED_BYTES].copy()).long().view(-1, rows, length)
    losses = [F.cross_entropy(model(x).logits[:, :-1].flatten(0, 1), x[:, 1:].flatten()) for x in batches]
    return f"{torch.stack(losses).mean() / math.log(2):.3f} bits per byte"


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="+", choices=RUNS, default=list(RUNS))
    options.add_argument("--seconds", type=int, default=60)
    arguments = options.parse_args()
    torch.set_num_threads(1)
    runs, table = Experiments(arguments), []
    books = np.concatenate([np.fromfile(runs.books[name], np.uint8) for name in TRAINING_BOOKS])
    for task in arguments.tasks:
        for name, rate in RUNS[task]:
            file = runs.out / f"peer-{task}-{name}-{rate}-{arguments.seconds}-{runs.scored_book.stem}.json"
            if not file.exists():
                torch.manual_seed(0)
                model, guided = make_model(name, task), name.endswith("guided")
                steps = train(model, task, books, rate, guided, arguments.seconds)
                result = score(model.eval(), task, np.fromfile(runs.scored_book, np.uint8))
                size = sum(parameter.numel() for parameter in model.parameters())
                file.write_text(json.dumps([task, name, rate, size, steps, result]))
            table.append(json.loads(file.read_bytes()))
    print_table(["task", "model", "rate", "parameters", "steps", "held out"], table)
