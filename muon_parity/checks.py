"""The options that `muon-parity` tries, and how far apart the results may be."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from muon_parity.oracle import Attention, Oracle, Rule
from muon_parity.problem import Arrays, Problem, worst_error

FLOAT64_LIMIT = 1e-10
GAUSSIAN_LIMIT = 2e-5
ILL_CONDITIONED_LIMIT = 1e-3
HALF_LIMITS = {"float16": 1e-2, "bfloat16": 8e-2}
HALF_REAL_LIMITS = {"float16": 4e-2, "bfloat16": 3e-1}
REPRODUCIBLE_LIMIT = 1e-3
# In float32, a few entries in 100,000 lie so near a threshold that they round the other way.
ROUNDED_LIMIT = 2e-2

# The keywords that change only the rounding, or where the work is done. The oracle has no use for
# these, and must have every other one.
_NOT_MATHEMATICAL = {
    *("dtype", "jit", "x64", "ensemble_axes"),
    *("ns_dtype", "ns_method", "ns_kernel", "master_weights", "reproducible", "offload_state"),
    *("share_replicas", "param_shardings", "process_group", "bucket_bytes", "capturable"),
}


def oracle_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that the oracle needs, or raises if it lacks one of them."""
    needed = {name: value for name, value in options.items() if name not in _NOT_MATHEMATICAL}
    if lacking := sorted(needed.keys() - {field.name for field in dataclasses.fields(Oracle)}):
        raise TypeError(
            f"The oracle has no option {', '.join(lacking)}, so it would check another update. "
            "Add the maths to muon_parity/oracle.py."
        )
    return needed


def oracle_for(problem: Problem, **options: Any) -> Oracle:
    """Returns the oracle for a driver's options."""
    return Oracle(problem.params, problem.rules, **oracle_options(options))


@dataclasses.dataclass(frozen=True)
class Check:
    """One row of the table.

    Attributes:
        options: The keywords that differ from the baseline: float32, a schedule and weight decay.
        gradients: A key of `gradients.KINDS`.
        limit: The largest relative error allowed in any update.
    """

    options: dict[str, Any]
    gradients: str = "gaussian"
    limit: float = GAUSSIAN_LIMIT

    @property
    def label(self) -> str:
        """The options as a user would write them."""
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items()) or "baseline"

    @property
    def needs_float64(self) -> bool:
        """Whether the device has to multiply in float64."""
        return self.exact or self.options.get("dtype") == "float64"

    @property
    def exact(self) -> bool:
        """Whether the twins have to agree bit for bit."""
        return self.options.get("reproducible", False)

    @property
    def is_layered(self) -> bool:
        """Whether it needs stacks of three layers."""
        return "stack" in self.options.get("lr_scale", ())

    def errors(self, drivers: Sequence[Any], size: int, steps: int) -> dict[tuple[str, str], float]:
        """Returns the worst relative error of an update, for each pair of implementations."""
        shapes: dict[str, tuple[int, ...]] = {
            "square": (size, size),
            "wide": (size, 4 * size),
            "tall": (4 * size, size),
            "fused": (size, 2 * size),
        }
        if not self.exact:  # The AdamW half is close, not bit-equal.
            shapes["bias"] = (size,)
        if "qk_clip" in self.options:
            shapes |= {"attn.q.weight": (size, size), "attn.k.weight": (size, size)}
        rules = {"fused": Rule(split=2)}
        if self.is_layered:
            shapes["stack"], rules["stack"] = (3, size, size), Rule(inputs=2, outputs=1)
        if self.is_layered and not self.exact:
            shapes["gains"], rules["gains"] = (3, size), Rule("adamw")
        problem = Problem.random(shapes, rules, kind=self.gradients, steps=steps)
        options = {
            "learning_rate": np.linspace(0.1, 0.05, steps, dtype=np.float32),
            "weight_decay": 0.1,
            "ns_dtype": self.options.get("dtype", "float32"),
            **self.options,
        }
        if options.get("stochastic_rounding"):  # Steps far below the spacing of the weights.
            problem, options["learning_rate"] = problem.in_bfloat16(), 2e-4
            options |= {"dtype": "bfloat16"}
        if options.get("skip_nonfinite"):
            problem.grads[steps // 2]["wide"][0, 0] = np.inf
        if options.pop("qk_clip", False):
            updates = _clipped_updates(problem, drivers, options)
        else:
            optimizers = {d.name: d(problem.params, problem.rules, **options) for d in drivers}
            optimizers["oracle"] = oracle_for(problem, **options)
            updates = {name: _replay(problem, x, options) for name, x in optimizers.items()}
        pairs = itertools.combinations(updates, 2)
        return {(one, other): worst_error(updates[one], updates[other]) for one, other in pairs}

    def passes(self, errors: dict[tuple[str, str], float]) -> bool:
        """Returns whether every error is within its limit."""
        return all(
            error <= (0 if self.exact and "oracle" not in pair else self.limit)
            for pair, error in errors.items()
        )


def _replay(problem: Problem, optimizer: Any, options: Mapping[str, Any]) -> list[Arrays]:
    """Returns each step's updates, and then any diagnostics of the last step."""
    found = problem.replay(optimizer)
    if options.get("diagnostics"):
        figures = optimizer.figures.items()
        found.append({f"{name} {key}": x for name, own in figures for key, x in own.items()})
    return found


def _clipped_updates(
    problem: Problem, drivers: Sequence[Any], options: dict[str, Any]
) -> dict[str, list[Arrays]]:
    """Replays the problem with one of two heads over QK-Clip's threshold at every step."""
    layer = Attention(2, query={"attn.q.weight": 0}, key={"attn.k.weight": 0})
    optimizers = {}
    for driver in drivers:
        clip = driver.package.QKClip({"attn": driver.package.Attention(2, query="q", key="k")})
        optimizers[driver.name] = driver(problem.params, problem.rules, qk_clip=clip, **options)
    optimizers["oracle"] = oracle_for(problem, attention={"attn": layer}, **options)
    maxima = {"attn": np.array([150.0, 50.0], np.float32)}
    return {
        name: [optimizer.step(grads, maxima) for grads in problem.grads]
        for name, optimizer in optimizers.items()
    }


class Linear(NamedTuple):
    """A schedule that both twins evaluate to the same bits, if its numbers have few of them."""

    start: float
    slope: float

    def __call__(self, step: Any) -> Any:
        """Returns the value after that many steps. It stays level from the eighth on."""
        return self.start + self.slope * (step - (step - 8) * (step > 8))


_SCHEDULES = {"momentum": Linear(0.75, 2**-6), "weight_decay": Linear(0.5, -(2**-5))}
_LAYERED = {"stack": [0.3, 1.0, 1.7], "gains": [[0.3], [1.0], [1.7]]}

CHECKS = [
    Check({}),
    Check({}, "real", ILL_CONDITIONED_LIMIT),
    Check({}, "rank one", ILL_CONDITIONED_LIMIT),
    Check({"ns_coefficients": "polar_express"}, "real", ILL_CONDITIONED_LIMIT),
    Check({"ns_coefficients": "you"}, "real", ILL_CONDITIONED_LIMIT),
    Check({"ns_coefficients": "deepseek_v4"}, limit=ILL_CONDITIONED_LIMIT),
    Check({"ns_method": "standard"}),
    Check({"ns_method": "gram"}),
    Check({"nesterov": False, "scaling": "spectral"}),
    Check({"scaling": 0.3, "lr_scale": {"*": 0.5}, "weight_decay_scale": {"*": 2.0}}),
    Check(_SCHEDULES),
    Check({"adam_b2": Linear(0.75, 2**-6), "adam_weight_decay": Linear(0.5, -(2**-5))}),
    Check({"lr_scale": _LAYERED}),
    Check({"adam_eps_root": 0.25}),
    Check({"normuon": True}),
    Check({"preconditioning": "aol"}),
    Check({"preconditioning": "schatten"}),
    Check({"qk_clip": True}),
    Check({"skip_nonfinite": True}),
    Check({"dion_fraction": 0.25}),
    Check({"dion_fraction": 0.25, "normuon": True}),
    Check({"hyperball": True}),
    Check({"offload_state": True}),
    Check({"diagnostics": True}),
    Check({"momentum_dtype": "int8"}, limit=ROUNDED_LIMIT),
    Check({"adam_dtype": "bfloat16"}, limit=ROUNDED_LIMIT),
    Check({"wire_dtype": "int8"}, limit=ROUNDED_LIMIT),
    Check({"stochastic_rounding": True}, limit=5 * ROUNDED_LIMIT),
    *(Check({"ns_dtype": dtype}, limit=limit) for dtype, limit in HALF_LIMITS.items()),
    *(Check({"ns_dtype": dtype}, "real", limit) for dtype, limit in HALF_REAL_LIMITS.items()),
    # What each device picks for itself, which is bfloat16 at worst.
    Check({"ns_dtype": None}, "real", HALF_REAL_LIMITS["bfloat16"]),
    Check({"dtype": "float64"}, "real", FLOAT64_LIMIT),
    Check({"dtype": "float64", "momentum_dtype": "int8"}, limit=FLOAT64_LIMIT),
    Check({"dtype": "float64", "wire_dtype": "int8"}, limit=FLOAT64_LIMIT),
    # In float32, an entry within rounding of zero may fall on either side of the mask.
    Check({"dtype": "float64", "cautious_weight_decay": True}, limit=FLOAT64_LIMIT),
    Check({"reproducible": True}, "real", REPRODUCIBLE_LIMIT),
    Check({"reproducible": True, "lr_scale": {"stack": _LAYERED["stack"]}, **_SCHEDULES}),
]
