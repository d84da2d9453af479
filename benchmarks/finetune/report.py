"""The results as Markdown tables."""

import math
from collections import defaultdict

import numpy as np

from benchmarks.finetune.training import Result, Run

OPTIMIZERS = ("AdamW", "Muon")


def table(results: dict[Run, Result]) -> str:
    """Returns a row for each rate, from the runs of one model and method.

    A loss is the mean and the standard deviation over the seeds. Each optimizer's lowest is bold.
    """
    seeds = defaultdict(list)
    for run, result in results.items():
        seeds[run.optimizer, run.rate].append(result)
    means = {key: Result(*np.mean(values, axis=0)) for key, values in seeds.items()}
    rates = sorted({run.rate for run in results})
    best = {
        name: min(rates, key=lambda rate: np.nan_to_num(means[name, rate].loss, nan=math.inf))
        for name in OPTIMIZERS
    }

    def loss(name: str, rate: float) -> str:
        losses = [result.loss for result in seeds[name, rate]]
        if not np.isfinite(losses).all():
            return "diverged"
        spread = f" ± {np.std(losses, ddof=1):.3f}" if len(losses) > 1 else ""
        text = f"{means[name, rate].loss:.3f}{spread}"
        return f"**{text}**" if rate == best[name] else text

    figures = Result._fields[1:]
    rows = [["rate", *OPTIMIZERS, *(f"{figure}: AdamW, Muon" for figure in figures)]]
    rows.append(["---"] * len(rows[0]))
    for rate in rates:
        pairs = zip(*(means[name, rate][1:] for name in OPTIMIZERS), strict=True)
        losses = (loss(name, rate) for name in OPTIMIZERS)
        rows.append([f"{rate:g}", *losses, *(f"{a:.2f}, {b:.2f}" for a, b in pairs)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += [
        f"\n{name}'s best rate is at an end of the range. Widen --rates."
        for name in OPTIMIZERS
        if best[name] in (rates[0], rates[-1])
    ]
    return "\n".join(lines)
