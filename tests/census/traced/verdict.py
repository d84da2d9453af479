"""What a trace or a label demands of one parameter, and whether a route keeps to it."""

import dataclasses
import fnmatch

from muon_core.matrix import Matrix, View
from tests.census.specimen import Either


@dataclasses.dataclass(frozen=True)
class Verdict:
    view: View | None  # its matrices, or None for AdamW
    reason: str
    either: bool = False  # It reads the model's raw input, so AdamW is defensible too.

    def allows(self, route):
        """The outputs may be split in any way. A stack must be taken matrix by matrix."""
        if route.rule != "muon" or self.view is None:
            return route.rule == "adamw" and (self.view is None or self.either)
        fan_out, fan_in = self.view.fan_out, self.view.fan_in
        return all(rows <= fan_out and columns == fan_in for _, rows, columns in route.matrices)

    def misses_split(self, route):
        """Whether a route that it allows joins matrices that lie side by side in the outputs."""
        return route.rule == "muon" and count(route.matrices) % count(self.view.matrices) != 0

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
            either=bool(found.matrix and found.reads_input),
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
