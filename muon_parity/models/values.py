"""Steps both twins and the oracle on samples of the models, and compares the updates."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muon_core.interop.record import Record
from muon_core.interop.relayout import Link
from muon_parity.checks import oracle_options
from muon_parity.models import draws, pairs, twins
from muon_parity.models.limits import Limits
from muon_parity.models.pairs import SIDES
from muon_parity.models.report import Difference
from muon_parity.models.samples import Sample
from muon_parity.models.twins import Twin
from muon_parity.oracle import Oracle, gram_svd
from muon_parity.problem import Arrays

VALUES, BITS = "values", "bits"
_LARGE = 1024  # Matrices with such a short side take nearly all of the time.

# These concern whole models. The samples have their routes spelt out, and are on one device.
_NOT_FOR_SAMPLES = (
    *("no_decay", "strict_rules", "scan_axis", "lr_scale", "weight_decay_scale", "qk_clip"),
    *("jax_rules", "torch_rules", "param_shardings", "ensemble_axes", "process_group"),
    "per_head",
)
# The random bits go by an entry's place in its array, which differs between the twins.
_RANDOM = ("stochastic_rounding", "adam_dtype")


def differences(
    both: Sequence[Twin], batch: Sequence[Sample], given: Mapping[str, Any]
) -> Iterator[Difference]:
    """Yields a difference for each real link whose sample is out of its limits."""
    options = {name: x for name, x in given.items() if name not in _NOT_FOR_SAMPLES}
    links = [link for sample in batch for link in sample.links]
    views = (link.source.record.view for link in links)
    is_large = any(min(sides) >= _LARGE for x in views if x for _, *sides in x.matrices)
    steps = 2 if is_large else 3
    for name in "learning_rate", "adam_learning_rate":
        if (rate := options.pop(name, None)) is not None:
            options[name] = draws.rate(rate, steps)
    problem = _Problem(links, options)
    trials = [_Trial(problem, both, problem.dtypes, options)]
    if trials[0].has_half_precision:  # Its limits could hide a small difference.
        trials.append(_Trial(problem, both, ("float32", "float32"), _in_float32(options)))

    exact = oracle_options({name: x for name, x in options.items() if name not in _RANDOM})
    exact |= {"diagnostics": False} | ({"svd": gram_svd} if is_large else {})
    oracle = Oracle(problem.weights[0], **problem.routes(0), **exact)
    for step in range(steps):
        grads = problem.gradients(step)
        expected = oracle.step(grads[0])
        for trial in trials:
            trial.step(grads, expected, oracle.params)

    for sample in batch:
        for index, link in enumerate(sample.links):
            if words := next(filter(None, (trial.verdict(link) for trial in trials)), None):
                yield from (Difference(real[index], *words) for real in sample.stands_for)


def _in_float32(options: Mapping[str, Any]) -> dict[str, Any]:
    dropped = {*_RANDOM, "ns_kernel"}
    dropped |= set() if "int8" in str(options.get("momentum_dtype")) else {"momentum_dtype"}
    return {name: x for name, x in options.items() if name not in dropped} | {"ns_dtype": "float32"}


class _Problem:
    """The same weights and gradients in each twin's layout, under made-up names."""

    def __init__(self, links: Sequence[Link], options: Mapping[str, Any]) -> None:
        self.links, self._options, self._rng = links, options, np.random.default_rng(0)
        self.records = [pairs.records(links, side) for side in SIDES]
        self.names = {x: f"p{i}" for own in self.records for i, x in enumerate(own)}
        self.dtypes = [own[0].dtype for own in self.records]
        self.weights = self._drawn(lambda x: draws.weight(x, options, self._rng))

    def routes(self, side: int) -> dict[str, Any]:
        """Returns the keywords that route one side, for a driver or the oracle."""
        named = {self.names[x]: x for x in self.records[side]}
        return {
            "rules": {name: draws.rule(x) for name, x in named.items()},
            "lr_scale": {name: x.lr_scale for name, x in named.items()},
            "weight_decay_scale": {name: x.decay_scale or 1.0 for name, x in named.items()},
        }

    def gradients(self, step: int) -> list[Arrays]:
        """Draws the next gradients."""
        return self._drawn(lambda x: draws.gradient(x, self._options, self._rng, step))

    def _drawn(self, draw: Callable[[Record], np.ndarray]) -> list[Arrays]:
        in_jax = {self.names[x]: draws.rounded(draw(x), self.dtypes) for x in self.records[0]}
        in_torch = {self.names[x]: np.zeros(x.shape, np.float32) for x in self.records[1]}
        for link in self.links:
            in_torch[self.names[link.target.record]][link.target.box] = self.moved(link, in_jax)
        return [in_jax, in_torch]

    def moved(self, link: Link, in_jax: Arrays) -> np.ndarray:
        """Returns a link's part of some JAX arrays, in torch's layout."""
        return link.move(np.asarray(in_jax[self.names[link.source.record]][link.source.box]))


class _Trial:
    """Both twins, and their errors summed over the steps so far."""

    def __init__(
        self,
        problem: _Problem,
        both: Sequence[Twin],
        dtypes: Sequence[str],
        options: Mapping[str, Any],
    ) -> None:
        self._problem, self._is_exact = problem, options.get("reproducible", False)
        rates = {name: x for name, x in options.items() if name.endswith("learning_rate")}
        self._drivers, self._limits = [], []
        for side, twin, dtype in zip(SIDES, both, dtypes, strict=True):
            keywords = problem.routes(side) | rates | twins.keywords(twin.framework, options)
            self._drivers.append(twin.driver(problem.weights[side], dtype=dtype, **keywords))
            self._limits.append(Limits(options, twin.platform, dtype))
        pairings = itertools.product(self._limits, problem.records[0])
        self.has_half_precision = any(limits.has_half_precision(x) for limits, x in pairings)
        # The size of the update, each twin's error, their distance, and each twin's limit.
        self._sums: dict[Link, np.ndarray] = collections.defaultdict(lambda: np.zeros(6))

    def step(self, grads: Sequence[Arrays], expected: Arrays, weights: Arrays) -> None:
        """Steps both twins. The oracle has moved its `weights` by `expected`."""
        problem = self._problem
        in_jax, in_torch = (x.step(own) for x, own in zip(self._drivers, grads, strict=True))
        for link in problem.links:
            ours, right, weight = (problem.moved(link, x) for x in (in_jax, expected, weights))
            theirs = in_torch[problem.names[link.target.record]][link.target.box]
            norms = map(np.linalg.norm, (right, ours - right, theirs - right, ours - theirs))
            limits = (x.allowed(link.source.record, right, weight) for x in self._limits)
            self._sums[link] += [*norms, *limits]

    def verdict(self, link: Link) -> tuple[str, str, str] | None:
        """Returns what differs and words for each twin, or None if all is well."""
        size, *errors, distance, in_jax, in_torch = self._sums[link]
        limits, size = (in_jax, in_torch), size or 1.0
        is_right = [error <= limit for error, limit in zip(errors, limits, strict=True)]
        if not all(is_right):
            ours, theirs = (
                "as the oracle" if right else f"{x / size:.1e} off (limit {limit / size:.0e})"
                for x, limit, right in zip(errors, limits, is_right, strict=True)
            )
            return VALUES, ours, theirs
        if self._is_exact and link.source.record.view and distance:
            return BITS, "as the oracle", f"{distance / size:.1e} off JAX"
        if distance > 1.5 * max(limits):  # Independent errors add up to 1.4 times the larger.
            return VALUES, "as the oracle", f"{distance / size:.1e} off JAX"
        return None
