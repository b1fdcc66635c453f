"""Section 3.1 of Nested Learning: linear attention, trained with momentum, is three memories in one.

python examples/nested_levels.py
"""

import torch
from torch import Tensor, nn

import fastweights as fw


class LinearAttention(nn.Module):
    """Equations 14–18. Each token takes one gradient step, of size 1, on −⟨M k, v⟩."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.projections = dim, nn.Linear(dim, 3 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.projections(x)[:, :, None].chunk(3, -1)
        empty = fw.ops.MemoryState.initial([x.new_zeros(len(x), 1, self.dim, self.dim)])
        lr = x.new_ones(q.shape[:3])
        y, _ = fw.ops.memory_scan(q, k, v, empty, lr=lr, rule="minibatch", objective="dot_product")
        return y[:, :, 0]

    def memory_levels(self) -> list[fw.layers.Level]:
        return [
            fw.layers.Level(
                name="memory",
                parameters=self.dim**2,
                compresses="keys → values",
                objective="dot product",
                period=1,
                unit="token",
            )
        ]


def lookup_task(rows: int) -> tuple[Tensor, Tensor]:
    """Four tokens hold a key and a value each, and a fifth asks for one of them."""
    keys, values = torch.eye(4).expand(rows, 4, 4), torch.randn(rows, 4, 4)
    asked = torch.randint(4, (rows,))
    question = torch.cat([torch.eye(4)[asked], torch.zeros(rows, 4)], -1)
    x = torch.cat([torch.cat([keys, values], -1), question[:, None]], 1)
    return x, values[torch.arange(rows), asked]


def train() -> tuple[LinearAttention, torch.optim.SGD, list[float]]:
    torch.manual_seed(0)
    model, losses = LinearAttention(8), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(300):
        x, answer = lookup_task(64)
        loss = (model(x)[:, -1, :4] - answer).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, optimizer, losses


if __name__ == "__main__":
    model, optimizer, losses = train()
    print(fw.describe_levels(model, optimizer))
    print(f"\nThe error on values that no weight has seen fell from {losses[0]:.2f} to {losses[-1]:.4f}.")
