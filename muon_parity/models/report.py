"""The text of a failure."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muon_core.interop.relayout import Link

_COLUMNS = "JAX parameter", "torch parameter", "differs", "in JAX", "in torch"
_MOST_ROWS = 12


class Difference(NamedTuple):
    """One way in which two partners are updated differently, with words for each twin."""

    link: Link
    what: str
    in_jax: str
    in_torch: str


def table(differences: Iterable[Difference], remedy: str) -> str:
    """Returns a row for each difference. Names that differ only by numbers share one."""
    alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for link, *words in differences:
        names = link.source.record.name, link.target.record.name
        alike.setdefault((*map(_unnumbered, names), words[0]), []).append((*names, *words))
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for (ours, theirs, *words), *others in alike.values():
        rows.append((ours, theirs + (f" and {len(others)} more" if others else ""), *words))
    widths = [max(map(len, column)) for column in zip(*rows[: _MOST_ROWS + 1], strict=True)]
    header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(["The updates differ:", "", header, *_first(lines), "", remedy])


def unpaired(problems: Iterable[str], has_collections: bool) -> str:
    """Returns the list of what could not be paired."""
    lines = [*{_unnumbered(problem): problem for problem in [*problems][::-1]}.values()][::-1]
    heading = "The parameters do not pair up:"
    remedy = "Where only names differ, pass name_map={jax_name: torch_name}: see docs/interop.md."
    if has_collections:
        remedy += ' Of Linen\'s variables, pass only those that train: variables["params"].'
    return "\n  ".join([heading, *_first(lines)]) + f"\n{remedy}"


def _first(lines: Sequence[str]) -> list[str]:
    rest = len(lines) - _MOST_ROWS
    return [*lines[:_MOST_ROWS], *([f"and {rest} more"] if rest > 0 else [])]


def _unnumbered(text: str) -> str:
    return re.sub(r"(?<=[._])\d+(?=\.)", "*", text)
