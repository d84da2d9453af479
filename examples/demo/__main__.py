"""Trains a small transformer with Muon and with AdamW, while the PyTorch twin follows Muon."""

import argparse
import os
import sys
from pathlib import Path

import jax

from examples.demo import recipe, report, text
from examples.demo.training import Task, make_mesh
from examples.demo.twin import Twin

EVALUATE_EVERY = 10


def sweep(task: Task, steps: int) -> float:
    """Trains AdamW at each rate of the sweep, and returns the best."""
    losses = {}
    for peak in recipe.SWEEP:
        for step in task.train(recipe.adamw(recipe.schedule(peak, steps)), steps):
            if step.number == steps:
                losses[peak] = task.evaluate(step.params)
        print(f"AdamW at rate {peak:<6} ends at {losses[peak]:.3f}", flush=True)
    return min(losses, key=losses.get)


def race(task: Task, peak: float, steps: int) -> tuple[report.Curve, report.Curve, float]:
    """Trains side by side. Returns Muon's curve, AdamW's, and the twins' final difference."""
    rate = recipe.schedule(peak, steps)
    optimizer = recipe.muon(rate, task.shardings)
    muon_run = task.train(optimizer, steps)
    adamw_run = task.train(recipe.adamw(rate), steps)
    twin = Twin(task.params, rate, recipe.MAX_NORM, **recipe.OPTIONS)

    muon_losses, adamw_losses = {}, {}
    print("\n step    Muon   AdamW   JAX vs PyTorch", flush=True)
    for muon, adamw in zip(muon_run, adamw_run, strict=True):
        twin.step(muon.grads)
        n = muon.number
        if n % EVALUATE_EVERY == 0 or n == steps:
            muon_losses[n] = task.evaluate(muon.params)
            adamw_losses[n] = task.evaluate(adamw.params)
            gap = twin.difference(muon.params)
            print(f"{n:5} {muon_losses[n]:7.3f} {adamw_losses[n]:7.3f} {gap:16.1e}", flush=True)
    print(f"\nJAX:     {task.runs_on(optimizer)}\nPyTorch: {twin.ran_on()}")
    return muon_losses, adamw_losses, gap


def main(argv: list[str] | None = None) -> None:
    """Runs the demo."""
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own source)")
    parser.add_argument("--encoding", default=text.ENCODING, help="of the text (default: UTF-8)")
    parser.add_argument("--steps", type=int, default=recipe.STEPS, help="default: %(default)s")
    parser.add_argument("--sweep", action="store_true", help="first tune AdamW's rate anew")
    parser.add_argument("--out", type=Path, default=Path("out/demo"), help="the plot's folder")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}. Give 1 or more.")
    try:
        if args.text:
            corpus = text.read(args.text.expanduser(), args.encoding)
        else:
            corpus = text.standard_library()
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    mesh = make_mesh()
    task = Task(corpus, mesh)
    size = sum(param.size for param in jax.tree.leaves(task.params))
    axes = " x ".join(f"{length} {name}" for name, length in mesh.shape.items())
    print(f"Text:  {args.text or 'the Python standard library'}, {len(corpus):,} bytes")
    print(f"Model: a byte-level transformer, {size:,} parameters")
    print(f"Mesh:  {axes}, on {mesh.devices.flat[0].device_kind} devices", flush=True)

    peak = sweep(task, args.steps) if args.sweep else recipe.PEAK_RATE
    tuned = "in this sweep" if args.sweep else "on the default text and steps (--sweep tunes anew)"
    print(f"Rate:  {peak} for both, AdamW's best {tuned}")
    muon, adamw, gap = race(task, peak, args.steps)

    report.plot(muon, adamw).savefig(args.out / "loss.png", dpi=150)
    print(f"\n{report.verdict(muon, adamw)}")
    print(f"The twins' weights differ by at most {gap:.1e} of the distance that they moved.")
    print(f"Saved the plot as {args.out / 'loss.png'}")


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The twins share a card.
    jax.config.update("jax_num_cpu_devices", 4)  # Used only where there is no accelerator.
    main()
