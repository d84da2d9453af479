"""Compares all that the twins decide for each pair of parameters. Nothing here is rounded."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muon_core.interop.record import Record
from muon_core.interop.relayout import Link, Piece
from muon_core.qk_clip import QKClip, find_layers
from muon_core.routing import FROZEN, MUON, factors, rules
from muon_parity.models import pairs, samples
from muon_parity.models.report import Difference
from muon_parity.models.twins import Twin

RULE, MATRICES, RATE, DECAY, CLIP = "rule", "matrices", "rate", "decay", "qk_clip"
FIELDS = {RATE: "lr_scale", DECAY: "decay_scale"}
_UNCLIPPED = -1


class Comparison:
    """Finds what differs in the pairs of two models."""

    def __init__(self, twins: Sequence[Twin], options: Mapping[str, Any]) -> None:
        self._twins, self._options = twins, options
        self._verdicts: dict[Any, bool] = {}
        self._heads = _clipped_heads(twins, options)

    def differences(self, links: Sequence[Link]) -> list[Difference]:
        """Lists each way in which the two ends of a link are updated differently."""
        return [difference for link in links for difference in self._of(link)]

    def verdict(self, link: Link) -> frozenset[str]:
        """Returns what differs, but for the transposing of a square where that changes nothing."""
        found = frozenset(difference.what for difference in self._of(link))
        if MATRICES in found and not _tells_rows_from_columns(self._options):
            for side, piece in enumerate(pairs.ends(link)):
                view: Any = piece.record.view
                if view.split == (view.fan_in,) and view.interleave == 1:
                    turned = dataclasses.replace(view, inputs=view.outputs, outputs=view.inputs)
                    record = dataclasses.replace(piece.record, view=turned)
                    if self.has_same_matrices(pairs.with_record(link, side, record)):
                        return found - {MATRICES}
        return found

    def _of(self, link: Link) -> Iterator[Difference]:
        both = pairs.ends(link)
        if not all(map(is_still, both)):
            yield from self._of_the_step(link)
        heads = [x.get(p.record.name, _UNCLIPPED) for x, p in zip(self._heads, both, strict=True)]
        is_left_out = pairs.has_frozen_end(link) and not all(map(is_still, both))
        if not (is_left_out or _agree(link, *heads)):
            yield Difference(link, CLIP, *map(_clipped, heads, both))

    def _of_the_step(self, link: Link) -> Iterator[Difference]:
        both = pairs.ends(link)
        chosen = {piece.record.rule for piece in both}
        if len(chosen) > 1:
            routes = (x.routes[p.record.name] for x, p in zip(self._twins, both, strict=True))
            yield Difference(link, RULE, *(f"{x.rule} ({x.reason})" for x in routes))
        elif chosen == {MUON} and not self.has_same_matrices(link):
            yield Difference(link, MATRICES, *(_matrices(piece.record) for piece in both))
        if FROZEN in chosen:
            return
        for what, field in FIELDS.items():
            given = [getattr(piece.record, field) for piece in both]
            if (what == RATE or any(map(self._decays, chosen))) and not _agree(link, *given):
                yield Difference(link, what, *map(_factor, given, both))

    def has_same_matrices(self, link: Link) -> bool:
        """Says whether Muon sees the same matrices at both ends. Like layers share the work."""
        key = *map(_geometry, pairs.ends(link)), link.source_order, link.target_order
        if key not in self._verdicts:
            self._verdicts[key] = samples.cut([link])[0].neurons() is not None
        return self._verdicts[key]

    def _decays(self, rule: str) -> bool:
        if rule == MUON and self._options.get("hyperball"):
            return False
        decay = self._options.get("weight_decay" if rule == MUON else "adam_weight_decay")
        return callable(decay) or bool(decay)


def is_still(piece: Piece) -> bool:
    """Says whether it is frozen, or has a rate of 0, which stops the decay too."""
    return piece.record.rule == FROZEN or not pairs.within(piece.record.lr_scale, piece.box).any()


def _tells_rows_from_columns(options: Mapping[str, Any]) -> bool:
    """Says whether a square matrix gets another update than its transpose."""
    if any(options.get(name) for name in ("normuon", "dion_fraction", "reproducible")):
        return True
    has_scales = any("int8" in str(options.get(x)) for x in ("momentum_dtype", "wire_dtype"))
    return has_scales or options.get("preconditioning", "frobenius") != "frobenius"


def _geometry(piece: Piece) -> Any:
    view = piece.record.view
    assert view is not None
    return view, piece.part, tuple((a, None if a in view.batch else i) for a, i in piece.layer)


def _agree(link: Link, ours: Any, theirs: Any) -> bool:
    """Compares numbers, or arrays that broadcast to their parameters, entry by entry in float32."""
    both = pairs.ends(link)
    a, b = (pairs.within(np.float32(x), p.box) for x, p in zip((ours, theirs), both, strict=True))
    if a.size == b.size == 1:
        return a.item() == b.item()
    shapes = [piece.sizes(range(len(piece.box))) for piece in both]
    return bool((link.move(np.broadcast_to(a, shapes[0])) == b).all())


def _matrices(record: Record) -> str:
    assert record.view is not None
    shapes = ", ".join(f"{n} of {rows} x {columns}" for n, rows, columns in record.view.matrices)
    return f"{shapes}: {rules.spell(record.view)}"


def _factor(factor: factors.Factor, piece: Piece) -> str:
    own = pairs.within(factor, piece.box)
    return f"{factors.words(own)} x" if own.any() else "none"


def _clipped(heads: Any, piece: Piece) -> str:
    own = pairs.within(heads, piece.box)
    count = np.count_nonzero(own != _UNCLIPPED)
    return f"{count} outputs, in {len(np.unique(own[own != _UNCLIPPED]))} groups" if count else "no"


def _clipped_heads(twins: Sequence[Twin], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Numbers, in each twin's clipped parameters, the factor of QK-Clip that each output takes."""
    found: list[dict[str, Any]] = [{} for _ in twins]
    if (clip := options.get("qk_clip")) is None:
        return found
    models = [[*twin.routes.values()] for twin in twins]
    for glob, attention in clip.layers.items() if options.get("strict_rules", True) else ():
        if not find_layers(alone := QKClip({glob: attention}), models[0], strict=False):
            find_layers(alone, models[1], strict=True)
    for routes, own in zip(models, found, strict=True):
        for layer in find_layers(clip, routes, strict=False).values():
            for name, view, rows in layer.targets:
                # With the count of query heads, which decides whose logits a factor follows.
                numbers = np.where(rows == 2 * layer.kv_heads, _UNCLIPPED, rows)
                numbers = np.where(numbers < 0, numbers, numbers + 2 * layer.shape[-1] ** 2)
                sizes = [view.shape[a] if a in view.outputs else 1 for a in view.order]
                own[name] = numbers.reshape(sizes).transpose(view.inverse)
    return found
