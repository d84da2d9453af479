"""The measurements as Markdown and as a plot."""

import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.step.compare import Comparison, Row, median_ratio
from benchmarks.step.contenders import BASELINES
from benchmarks.step.depth import DepthStudy
from benchmarks.step.worker import Device

_COLORS = {"twin": "tab:blue", "peer": "tab:orange", "scale": "tab:gray"}
_COLUMNS = (
    *("optimizer", "dtype", "step, ms", "range, ms", "host, ms", "speed-up", "error", "GFLOP"),
    *("share of dense rate", "peak MB", "compile, s"),
)
_LEGEND = """\
Times are medians. A speed-up is the median of the ratios within each round, over
`optax.contrib.muon` in JAX and over the dense iteration in PyTorch. The error is the worst relative
distance of a first update from the same update in float64. The host's time ends when the step has
been launched, so on an accelerator a step that takes no longer is waiting for the host. The share
is an optimizer's own FLOPs in a second, over those of a large dense product in the same round.
Peak memory is its state and temporaries, without weights and gradients."""


def heading(devices: Iterable[Device]) -> str:
    """Returns the hardware and the versions."""
    lines = [
        f"- {device.version} on {_cpu() if device.platform == 'cpu' else device.name}, "
        f"iterating in {device.dtype}"
        for device in devices
    ]
    return "\n".join(["# Optimizer step", "", *lines])


def comparison_tables(comparisons: Sequence[Comparison]) -> str:
    """Returns a table for each shape set, with each twin's margin over its fastest peer."""
    parts = [_LEGEND]
    for comparison in comparisons:
        cells = [_cells(row, comparison) for row in comparison.rows]
        notes = [
            f"Rounds: {len(rates)}. {name.upper()} dense rate {median(rates) / 1e9:,.0f} GFLOP/s."
            for name, rates in comparison.matmul_rates.items()
        ]
        notes += [margin for row in comparison.rows if (margin := _margin(row, comparison.rows))]
        notes += [f"`{row.name}`: {row.note}." for row in comparison.rows if row.note]
        parts += [f"## {comparison.title}", _table(_COLUMNS, cells)]
        parts.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(parts)


def depth_tables(study: DepthStudy) -> str:
    """Returns the growth of time and workspace with depth, and the compile times."""
    cells = [
        (
            shallow.name,
            f"{shallow.layers} to {deep.layers}",
            f"{_ms(median(shallow.seconds))} to {_ms(median(deep.seconds))}",
            f"{median_ratio(deep.seconds, shallow.seconds):.2f}x",
            f"{shallow.workspace_bytes / 1e6:,.1f} to {deep.workspace_bytes / 1e6:,.1f}",
        )
        for shallow, deep in study.runs
    ]
    columns = ("optimizer", "layers", "step, ms", "growth", "workspace, MB")
    parts = [f"## Depth, on GPT-2 blocks of width {study.width}", _table(columns, cells)]
    if times := study.compile_seconds:
        cells_of_times = [
            (name, f"{median(s):.2f}", f"{median_ratio(s, times[BASELINES['jax']]):.2f}x")
            for name, s in times.items()
        ]
        what = f"trace and compile {study.compiled_layers} unscanned layers, s"
        parts.append(_table(("optimizer", what, "ratio"), cells_of_times))
    return "\n\n".join(parts)


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    """Draws the step times at equal precision, one panel per shape set, with a dot per round."""
    height = sum(0.9 + 0.25 * len(comparison.rows) for comparison in comparisons)
    figure = Figure(figsize=(8, height + 0.4), layout="constrained")
    panels = figure.subplots(len(comparisons), squeeze=False)[:, 0]
    for panel, comparison in zip(panels, comparisons, strict=True):
        for row in comparison.rows:
            if row.seconds and row.equal_precision:
                panel.barh(row.name, 1e3 * median(row.seconds), color=_COLORS[row.role])
                panel.plot([1e3 * s for s in row.seconds], [row.name] * len(row.seconds), "k.")
        panel.invert_yaxis()
        panel.set(title=comparison.title, xlabel="ms per step")
    labels = {"twin": "this project", "peer": "other Muon", "scale": "AdamW"}
    handles = [Patch(color=_COLORS[role], label=label) for role, label in labels.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def _cells(row: Row, comparison: Comparison) -> Sequence[str]:
    dtype = row.dtype if row.equal_precision else f"{row.dtype} (not equal precision)"
    if not row.seconds or row.peak_bytes is None:
        return row.name, dtype, "not run", *[""] * (len(_COLUMNS) - 3)
    baseline = next((r.seconds for r in comparison.rows if r.name == BASELINES[row.framework]), [])
    at_full_rate = [row.flops / rate for rate in comparison.matmul_rates[row.platform]]
    is_muon = row.role != "scale"
    return (
        row.name,
        dtype if is_muon else "",
        _ms(median(row.seconds)),
        f"{_ms(min(row.seconds))} to {_ms(max(row.seconds))}",
        "" if row.platform == "cpu" else _ms(median(row.host_seconds)),
        f"{median_ratio(baseline, row.seconds):.2f}x" if baseline else "",
        f"{row.error:.0e}" if is_muon else "",
        f"{row.flops / 1e9:,.1f}" if is_muon else "",
        f"{median_ratio(at_full_rate, row.seconds):.0%}" if is_muon and row.equal_precision else "",
        f"{row.peak_bytes / 1e6:,.1f}",
        f"{row.compile_seconds:.1f}",
    )


def _margin(twin: Row, rows: Sequence[Row]) -> str | None:
    """Returns a sentence on a twin and its closest rivals, in its own framework and in any."""
    comparable = [row for row in rows if row.equal_precision and row.platform == twin.platform]
    peers = [row for row in comparable if row.role == "peer" and row.seconds]
    if twin.role != "twin" or not (twin.seconds and twin.equal_precision and peers):
        return None
    ratios = {peer.name: median_ratio(peer.seconds, twin.seconds) for peer in peers}
    fastest = min(ratios, key=ratios.__getitem__)
    text = f"`{twin.name}` has {ratios[fastest]:.2f}x the speed of the fastest peer, `{fastest}`"
    own = [peer.name for peer in peers if peer.framework == twin.framework]
    if own and fastest not in own:
        closest = min(own, key=ratios.__getitem__)
        text += f", and {ratios[closest]:.2f}x that of `{closest}`"
    return f"{text}."


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 2}f}"


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {models[0] if models else platform.machine()}"
