"""Seeded random models and variants, and their run on one device and by the oracle.

The gradients are those of `flat_trial`, so they are exact on any number of ranks.
"""

import random

import torch
import torch.distributed as dist
from torch import nn

from muon_parity import oracle
from muon_parity.checks import ROUNDED_LIMIT, oracle_options
from muon_parity.oracle import Oracle, Rule, relative_error
from muon_torch import Attention, Matrix, Muon, QKClip
from tests.torch_twin.trial import ADAMW, UNDECAYED
from tests.trainers import flat_trial as trial
from tests.variant_cases import assert_same_figures

CHOICES = {
    "normuon": [False, True],
    "dion_fraction": [None, None, 0.4],
    "momentum_dtype": [None, "int8", "bfloat16"],
    "adam_dtype": [None, None, "bfloat16"],
    "wire_dtype": [None, None, "int8"],
    "cautious_weight_decay": [False, True],
    "diagnostics": [False, True],
    "offload_state": [False, False, True],
    "bucket_bytes": [300, 2000, 2**27],
}
ROUNDING = "momentum_dtype", "adam_dtype", "wire_dtype", "ns_dtype"
# A narrow `ns_dtype` travels in that type, which is one more rounding than on one device.
NARROW = dict.fromkeys(ROUNDING) | {"ns_dtype": "float16", "dion_fraction": None, "normuon": True}
NARROW |= {"cautious_weight_decay": False, "diagnostics": False}
FIXED = {-1: NARROW, -2: NARROW | {"ns_kernel": "triton", "ns_steps": 1, "momentum": 0.5}}
HEADS, KV_HEADS, THRESHOLD = 4, 2, 0.3


class Draw:
    """A model and the options of its Muon."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.seed, self.limit = seed, ROUNDED_LIMIT if seed in FIXED else trial.LIMIT
        self.is_half = rng.random() < 0.25 and seed not in FIXED  # It then rounds at random.
        self.options = {keyword: rng.choice(values) for keyword, values in CHOICES.items()}
        self.options["capturable"] = not self.options["offload_state"] and rng.random() < 0.3
        last = rng.choice(["hyperball", "qk_clip", "qk_clip", None])
        self.options |= {"hyperball": last == "hyperball"} | FIXED.get(seed, {})
        self.clips = last == "qk_clip" and not self.options["hyperball"]
        self.width, self.head = rng.randint(5, 13), rng.randint(2, 3)
        self.matrices = [_matrix(rng) for _ in range(rng.randint(3, 6))]

    def net(self):
        """Returns the model, whose `blocks` may be wrapped one by one."""
        query, key = (trial.Dense(self.width, n * self.head) for n in (HEADS, KV_HEADS))
        blocks = [trial.Block(w=shape, gain=shape[:1]) for shape, _ in self.matrices]
        model = trial.Block(
            table=trial.Lookup(7, self.width),
            attention=trial.Block(query=query, key=key),
            blocks=nn.ModuleList(blocks),
        )
        return trial.started(model).to(torch.bfloat16 if self.is_half else torch.float32)

    def muon(self, model, logits=lambda step: maxima(step, dist.get_rank())):
        """Returns the optimizer. A hook hands it the maxima of each of `steps`."""
        rules = {f"blocks.{i}.w": Matrix(**x) for i, (_, x) in enumerate(self.matrices)}
        rules |= {"attention.*.weight": "muon"}
        layers = {"attention": Attention(HEADS, KV_HEADS, "query", "key")}
        clip = QKClip(layers, THRESHOLD) if self.clips else None
        options = trial.RATES | trial.OPTIONS | self.options
        optimizer = Muon(model, rules=rules, qk_clip=clip, **options)
        if self.clips:
            optimizer.register_step_pre_hook(
                lambda _, args, kwargs: (args, {"max_logits": logits(self.step)})
            )
        return optimizer

    def steps(self, numbers, optimizer):
        """Yields each number, once the rates and the maxima are those of that step."""
        for self.step in numbers:
            for group in optimizer.param_groups:  # So a resume needs the saved rates.
                group["lr"] = group["lr"] * (0.5 if self.step else 1)
            yield self.step

    def check(self, found, ranks, rounds_state=False):
        """Holds each rank's `outcome` against one device, with `ranks[step]` in each step.

        With `rounds_state`, the state is rounded to bfloat16 before the last one.
        """
        model = self.net()
        start = {name: x.detach().double() for name, x in model.named_parameters()}
        every = [[maxima(step, rank) for rank in range(n)] for step, n in enumerate(ranks)]
        optimizer, reference = self.muon(model, every.__getitem__), self._oracle(start)
        for step in self.steps(range(len(ranks)), optimizer):
            for name, x in model.named_parameters():
                each = [trial.numbers(x.shape, name, step, 0, r) for r in range(ranks[step])]
                x.grad = (sum(each) / len(each)).to(x.dtype)
            if step == len(ranks) - 1:
                flops = trial.count_flops(optimizer)
                for state in optimizer.state.values() if rounds_state else ():
                    torch._foreach_copy_([*state.values()], [x.bfloat16() for x in state.values()])
            optimizer.step()
            if reference:
                largest = torch.stack([x["attention"] for x in every[step]]).amax(0)
                grads = {name: x.grad for name, x in model.named_parameters()}
                reference.step(grads, {"attention": largest} if self.clips else ())
        alone, figures, once = outcome(dict(model.named_parameters()), optimizer, flops)
        for weights, measured, _ in found:
            assert weights.keys() == alone.keys()
            for expected in alone, *([reference.params] if reference else []):
                for name, x in weights.items():
                    moved = torch.as_tensor(expected[name]) - start[name]
                    error = relative_error(x - start[name], moved)
                    assert error <= self.limit, f"{name} is off by {error:.1e}: {self.options}"
            assert_same_figures(measured, figures)
        # The counter does not see Triton's products. It does see those of the diagnostics, which
        # include whatever room a mesh has left for the lines that Dion2 might choose.
        has_room = self.options["diagnostics"] and self.options["dion_fraction"]
        if "ns_kernel" not in self.options and not has_room:
            assert sum(flops for _, _, flops in found) == once > 0, self.options

    def _oracle(self, start):
        """Returns none if the run rounds to few bits, where float64 would flip some."""
        if self.is_half or any(map(self.options.get, ROUNDING)):
            return None
        rules = {name: UNDECAYED for name, x in start.items() if x.ndim == 1}
        rules |= {f"blocks.{i}.w": Rule(**x) for i, (_, x) in enumerate(self.matrices)}
        sides = ({f"attention.{x}.{y}": 0 for y in ("weight", "bias")} for x in ("query", "key"))
        layers = {"attention": oracle.Attention(HEADS, KV_HEADS, *sides)}
        options = {k: x for k, x in self.options.items() if x and k != "capturable"}
        return Oracle(
            start,
            rules | {"table.weight": ADAMW},
            learning_rate=lambda step: trial.RATES["lr"] / 2**step,
            adam_learning_rate=lambda step: trial.RATES["adam_lr"] / 2**step,
            attention=layers if self.clips else {},
            threshold=THRESHOLD,
            **oracle_options(trial.OPTIONS | options),
        )


def maxima(step, rank):
    return {"attention": trial.numbers((HEADS,), step, rank)}


def outcome(weights, optimizer, flops):
    """Returns the weights, the diagnostics if any, and the FLOPs of the steps that were counted."""
    measures = "diagnostics" in dict(optimizer._ungrouped)
    figures = optimizer.diagnostics() if measures else {}
    figures = {name: {k: float(x) for k, x in found.items()} for name, found in figures.items()}
    return {name: x.detach().double() for name, x in weights.items()}, figures, sum(flops)


def _matrix(rng):
    """Returns a parameter's shape, and the keywords of its `Matrix`."""
    split = rng.choice([1, 1, 2, (rng.randint(3, 5), 3, 3)])
    interleave = 1 if split == 1 else rng.randint(1, 2)
    rows = (sum(split) if isinstance(split, tuple) else split * rng.randint(3, 11)) * interleave
    inputs = rng.choice([[rng.randint(3, 17)]] * 2 + [[rng.randint(2, 4), 1, rng.randint(2, 3)]])
    batch = rng.choice([[], [], [rng.randint(2, 5)]])
    axes = [("outputs", rows), *(("inputs", n) for n in inputs), *(("batch", n) for n in batch)]
    rng.shuffle(axes)
    kinds, shape = zip(*axes, strict=True)
    columns = tuple(axis for axis, kind in enumerate(kinds) if kind == "inputs")
    layout = {"inputs": columns, "outputs": kinds.index("outputs")}
    return shape, layout | {"split": split, "interleave": interleave}
