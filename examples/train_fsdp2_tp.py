"""Trains a byte-level transformer with Muon under FSDP2 x tensor parallelism, and resumes.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/train_fsdp2_tp.py --tp 2

It uses one GPU per rank if there are any, and the CPU otherwise. Run it again, on any number of
ranks and with any --tp, and it carries on from the newest checkpoint in --out.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import muon_torch

WIDTH, HEADS, LAYERS, LENGTH = 128, 8, 2, 64


class Block(nn.Module):
    """Causal self-attention, then a feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Maps (batch, length, width) to the same, with whichever heads this rank holds."""
        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the mean loss on windows of LENGTH + 1 bytes."""
        x = self.blocks(self.embed(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.lm_head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def parallelize(model: Transformer, mesh: DeviceMesh) -> None:
    """Shards the blocks over both mesh axes, and everything else over the data axis."""
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    for block in model.blocks:
        parallelize_module(
            block, mesh["tp"], plan | dict.fromkeys(("o", "down"), RowwiseParallel())
        )
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])


class Run:
    """What a checkpoint holds, in the form that `torch.distributed.checkpoint` asks for."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer, self.step = model, optimizer, 0

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's shards, under names that do not depend on the layout."""
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over a state that has been resharded for this rank."""
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]


def batch(text: Tensor, step: int, size: int, data_mesh: DeviceMesh) -> Tensor:
    """Returns this rank's part of a batch that depends on the step alone."""
    windows = text.unfold(0, LENGTH + 1, 1)
    picks = torch.randint(len(windows), (size,), generator=torch.Generator().manual_seed(step))
    own = picks.chunk(data_mesh.size())[data_mesh.get_local_rank()]
    return windows[own].long().to(data_mesh.device_type)


def train(args: argparse.Namespace, text: Tensor, mesh: DeviceMesh) -> None:
    """Trains up to `args.steps`, from the newest complete checkpoint if there is one."""
    torch.manual_seed(0)
    model = Transformer().to(mesh.device_type)
    parallelize(model, mesh)
    optimizer = muon_torch.Muon(model, lr=args.lr, weight_decay=0.1)
    report(muon_torch.explain(model))

    run = Run(model, optimizer)
    if finished := sorted(args.out.glob("step-*/.metadata")):  # That file is written last.
        dcp.load({"run": run}, checkpoint_id=finished[-1].parent)
        report(f"Resumed after step {run.step}.")

    while run.step < args.steps:
        run.step += 1
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(run.step / 10, (10 / run.step) ** 0.5)
        loss = model(batch(text, run.step, args.batch_size, mesh["data"]))
        loss.backward()
        norm = muon_torch.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if run.step % args.save_every == 0 or run.step == args.steps:
            dcp.save({"run": run}, checkpoint_id=args.out / f"step-{run.step:09}")
            total = loss.detach()
            dist.all_reduce(total)
            report(f"step {run.step}: loss {total / mesh.size():.4f}, gradient norm {norm:.3f}")


def report(message: object) -> None:
    """Prints on the first rank."""
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    """Checks the command line, joins the other ranks and trains."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's own help)")
    parser.add_argument("--out", type=Path, default=Path("out/fsdp2_tp"), help="for checkpoints")
    parser.add_argument("--tp", type=int, default=2, help="ranks per tensor-parallel group")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=24, help="over all ranks")
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args()

    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun; --help shows how")
    ranks = int(os.environ["WORLD_SIZE"])
    if args.tp < 1 or ranks % args.tp or HEADS % args.tp:
        parser.error(f"--tp {args.tp} must divide both the {ranks} ranks and the {HEADS} heads")
    if args.batch_size < 1 or args.batch_size % (ranks // args.tp):
        parser.error(f"--batch-size {args.batch_size} must be a multiple of {ranks // args.tp}")
    if args.save_every < 1:
        parser.error(f"--save-every {args.save_every} must be at least 1")
    if args.text and not (args.text.is_file() and args.text.stat().st_size > LENGTH):
        parser.error(f"--text {args.text} must be a file of more than {LENGTH} bytes")
    text = (
        args.text.read_bytes() if args.text else "".join(pydoc_data.topics.topics.values()).encode()
    )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    try:
        mesh = init_device_mesh(device, (ranks // args.tp, args.tp), mesh_dim_names=("data", "tp"))
        train(args, torch.frombuffer(bytearray(text), dtype=torch.uint8), mesh)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
