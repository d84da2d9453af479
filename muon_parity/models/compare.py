"""The stages of `assert_same_update`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from muon_core.interop.relayout import Link
from muon_core.routing import FROZEN
from muon_parity.checks import Check
from muon_parity.models import advice, pairs, partners, report, routes, samples, twins, values
from muon_parity.models.report import Difference
from muon_parity.models.twins import Twin

_A_FAULT = (
    "The routes agree, so no rule mends this: a twin computes something else on this machine, or "
    "has been patched. Run muon-parity, and report its table with this one."
)


def failure(params: Any, model: Any, name_map: Any, given: Mapping[str, Any]) -> str | None:
    """Returns the text of a failure, or None. `given` holds the options and each twin's rules."""
    options = twins.read_options(given)
    both = twins.route(params, model, options)
    twins.check_globs(both, options.get("strict_rules", True))
    comparison = routes.Comparison(both, options)
    links, problems = partners.find(both, name_map, comparison)
    if problems:
        return report.unpaired(problems, twins.has_collections(params))
    if found := comparison.differences(links):
        mended = advice.keywords(both, links, found, comparison)
        if not _has_function(both, mended):  # What was frozen shows its rate and decay only now.
            both = twins.route(params, model, options | mended)
            links, _ = partners.find(both, name_map, comparison)
            mended |= advice.keywords(both, links, comparison.differences(links), comparison)
        return report.table(found, _remedy(both, found, mended))
    if all(map(pairs.has_frozen_end, links)):
        raise ValueError("Neither model has a parameter that trains, so there is nothing to check.")
    _warn_of_second_biases(both[1], links)

    # The caller may be inside the contexts in which it built the models.
    with jax.set_mesh(None), torch.device("cpu"), torch.inference_mode(False):
        batches = samples.batches(links)
        if found := [x for batch in batches for x in values.differences(both, batch, options)]:
            return report.table(found, _A_FAULT)
        return _clipping_failure(both, options)


def _has_function(both: Sequence[Twin], mended: Mapping[str, Any]) -> bool:
    """Says whether new rules would take the place of a function, which we cannot write out."""
    return any(x.router.function and f"{x.framework}_rules" in mended for x in both)


def _remedy(both: Sequence[Twin], found: Sequence[Difference], mended: Mapping[str, Any]) -> str:
    lines = ["To mend it, pass:", *(f"    {k}={x!r}," for k, x in mended.items())] if mended else []
    if _has_function(both, mended):
        lines.append("Where your rules are a function, make it return these for their names.")
    if any(difference.what == routes.CLIP for difference in found):
        lines.append("Describe each attention layer in qk_clip under its names in both models.")
    return "\n".join(lines)


def _clipping_failure(both: Sequence[Twin], options: Mapping[str, Any]) -> str | None:
    """The clipped outputs have been compared already. This checks the arithmetic, on one layer."""
    if options.get("qk_clip") is None:
        return None
    check = Check({"qk_clip": True})
    errors = check.errors([twin.driver for twin in both], size=32, steps=3)
    words = ", ".join(f"{one} vs {other} {x:.1e}" for (one, other), x in errors.items())
    return None if check.passes(errors) else f"The updates differ in qk_clip: {words}.\n{_A_FAULT}"


def _warn_of_second_biases(twin: Twin, links: Sequence[Link]) -> None:
    """Of all that trains, pairing leaves over only the second biases of recurrent layers."""
    left = {x: math.prod(r.param.shape) for x, r in twin.routes.items() if r.rule != FROZEN}
    for link in links:
        if link.target.record.name in left:
            left[link.target.record.name] -= math.prod(link.target.sizes())
    if names := [name for name, count in left.items() if count]:
        warnings.warn(
            f"{names} have entries with no partner in JAX, which were not compared. Torch's "
            "recurrent layers add two biases where Flax's have one, so under any optimizer their "
            "sum moves twice as far. For an LSTM or an RNN, freezing these evens that out.",
            stacklevel=4,
        )
