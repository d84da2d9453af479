"""The same transformer in PyTorch, and an optimizer that follows a JAX run gradient by gradient."""

from typing import Any

import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import muon_torch
from examples.demo.model import DEPTH, HEADS, WIDTH
from examples.demo.text import CONTEXT, VOCABULARY


class Block(nn.Module):
    """Causal self-attention, then a feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Maps (batch, length, width) to the same shape."""
        h = self.attention_norm(x)
        projections = self.query, self.key, self.value
        q, k, v = (f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in projections)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Transformer(nn.Module):
    """Predicts each next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.pos_embed = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Maps tokens of shape (batch, length) to logits."""
        x = self.embed(tokens) + self.pos_embed.weight[: tokens.shape[1]]
        return self.lm_head(self.norm(self.blocks(x)))


def to_torch(tree: nnx.State) -> dict[str, torch.Tensor]:
    """Copies Flax parameters or gradients into PyTorch's names and (out, in) layout."""
    tensors = {}
    for (*layer, kind), variable in nnx.to_flat_state(tree):
        array = np.asarray(variable[...])
        name = ".".join(map(str, [*layer, "weight"]))
        tensors[name] = torch.tensor(np.ascontiguousarray(array.T if kind == "kernel" else array))
    return tensors


class Twin:
    """Steps `muon_torch.Muon` on its own copy of the weights, with another run's gradients."""

    def __init__(
        self, params: nnx.State, schedule: optax.Schedule, max_norm: float, **options: Any
    ) -> None:
        self.start = to_torch(params)
        self.max_norm = max_norm
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = Transformer()
        self.model.load_state_dict(self.start)
        self.model.to(self.device)
        self.optimizer = muon_torch.Muon(self.model, lr=1.0, **options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: float(schedule(step))
        )

    def step(self, grads: nnx.State) -> None:
        """Clips the gradients and applies them."""
        for name, grad in to_torch(grads).items():
            self.model.get_parameter(name).grad = grad.to(self.device)
        nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        self.optimizer.step()
        self.scheduler.step()

    def ran_on(self) -> str:
        """Names the device and the back end of the latest step."""
        card = torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu"
        return f"{card}, {self.optimizer.backend} back end"

    def difference(self, params: nnx.State) -> float:
        """Returns the worst distance from `params`, relative to how far that weight has moved."""
        ours = self.model.state_dict()
        gaps = [
            (ours[name].cpu() - theirs).norm() / (theirs - self.start[name]).norm()
            for name, theirs in to_torch(params).items()
        ]
        return torch.stack(gaps).max().item()
