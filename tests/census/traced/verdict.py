"""What a trace or a label demands of one parameter, and whether a route keeps to it."""

import dataclasses
import fnmatch

from muon_core.matrix import Matrix, View
from tests.census.specimen import Either


@dataclasses.dataclass(frozen=True)
class Verdict:
    view: View | None  # its matrices, or None for AdamW
    reason: str
    either: bool = False  # It reads the model's raw input, so either rule is defensible.

    def allows(self, route):
        """A matrix may be split along its outputs, since one product hides what is fused in it."""
        if route.rule != "muon":
            return route.rule == "adamw" and (self.view is None or self.either)
        if self.view is None:
            return self.either
        most_rows, fan_in = max(rows for _, rows, _ in self.view.matrices), self.view.fan_in
        fits = all(rows <= most_rows and columns == fan_in for _, rows, columns in route.matrices)
        return fits and count(route.matrices) >= count(self.view.matrices)

    def is_split_by(self, route):
        """Whether a route that it allows has more matrices than it has."""
        return bool(self.view) and count(route.matrices) > count(self.view.matrices)

    def __str__(self):
        return f"{describe(self.view.matrices) if self.view else 'adamw'} ({self.reason})"


def count(matrices):
    return sum(n for n, _, _ in matrices)


def describe(matrices):
    return " + ".join(f"{n} of {rows} x {columns}" for n, rows, columns in matrices)


def is_vector(shape):
    return sum(side > 1 for side in shape) < 2


def tensors(routes):
    """The shapes of what is trained and is no vector."""
    return {
        name: x.shape for name, x in routes.items() if x.rule != "frozen" and not is_vector(x.shape)
    }


def from_decisions(decisions, routes):
    """`routes` come from any rules: they give the shapes, and what is not trained."""
    return {
        name: Verdict(
            found.matrix and View.of(name, routes[name].shape, found.matrix),
            found.reason,
            either=found.reads_input,
        )
        for name, found in decisions.items()
        if routes[name].rule != "frozen"
    }


def from_labels(labels, routes, outputs_first):
    """Reads labels as `tests.census.specimen` describes them. Raises if they do not fit."""
    if idle := [glob for glob in labels if not fnmatch.filter(routes, glob)]:
        raise LookupError(f"These labels match no parameter: {idle}")
    found = {}
    for name, shape in tensors(routes).items():
        label = next((x for glob, x in labels.items() if fnmatch.fnmatchcase(name, glob)), None)
        if label is None:
            raise LookupError(f"{name} has no label.")
        if label != "unused":
            found[name] = from_label(label, name, shape, outputs_first)
    return found


def from_label(label, name, shape, outputs_first):
    if isinstance(label, Either):
        return dataclasses.replace(from_label(label.label, name, shape, outputs_first), either=True)
    if label == "muon":
        axes = range(len(shape))
        label = Matrix(axes[1:], 0) if outputs_first else Matrix(axes[:-1], -1)
    return Verdict(None if label == "adamw" else View.of(name, shape, label), "label")
