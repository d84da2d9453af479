"""Prints the held-out loss of each model, method, optimizer and rate.

    python -m benchmarks.finetune
    python -m benchmarks.finetune --models distilbert/distilgpt2 --methods lora --rates 2e-4 4e-4

Each run is stored as it ends, so the same command goes on where it was stopped.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import transformers as tf

from benchmarks.finetune import report, tasks
from benchmarks.finetune.training import MEASURE_EVERY, Result, Run, held_out_loss, train

METHODS = ("lora", "full")
# Each range has both optimizers' best rates inside it.
RATES = {
    "EleutherAI/pythia-14m": {
        "lora": (2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3),
        "full": (2.5e-5, 5e-5, 1e-4, 2e-4, 4e-4),
    },
    "sentence-transformers/all-MiniLM-L6-v2": {
        "lora": (2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3, 1.28e-2),
        "full": (2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3),
    },
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(description="Fine-tune with Muon and with AdamW.")
    add = parser.add_argument
    add("--models", nargs="+", default=list(RATES), help="hub names or folders")
    add("--methods", nargs="+", default=METHODS, choices=METHODS)
    add("--rates", nargs="+", type=float, help="needed for models of your own")
    add("--steps", type=int, default=100)
    add("--seeds", type=int, default=3)
    add("--out", type=Path, default=Path("out/finetune.jsonl"), help="where the runs are stored")
    options = parser.parse_args(argv)
    if options.steps < MEASURE_EVERY or options.seeds < 1 or min(options.rates or [1]) <= 0:
        parser.error(f"give --steps of {MEASURE_EVERY} or more, and --seeds and --rates above 0")
    if not options.rates and (unknown := set(options.models) - set(RATES)):
        parser.error(f"give --rates to try for {', '.join(sorted(unknown))}")
    return options


def main(argv: list[str] | None = None) -> None:
    """Trains the runs that are not stored yet, seed by seed, and prints the tables."""
    options = parse_arguments(argv)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()
    stored = map(json.loads, options.out.read_text().splitlines())
    results = {Run(**run): Result(**result) for run, result in stored}

    loaded = {model: tasks.load(model) for model in options.models}
    studies = list(itertools.product(options.models, options.methods))
    runs = [
        Run(model, method, optimizer, rate, options.steps, seed)
        for seed in range(options.seeds)
        for model, method in studies
        for rate in options.rates or RATES[model][method]
        for optimizer in report.OPTIMIZERS
    ]
    for run in runs:
        if run not in results:
            results[run] = train(loaded[run.model], run)
            with options.out.open("a") as file:
                print(json.dumps([run._asdict(), results[run]._asdict()]), file=file)
            print(*run, f"{results[run].loss:.3f}", file=sys.stderr)

    for model, method in studies:
        before = held_out_loss(loaded[model].model, loaded[model])
        print(f"\n{model}, {method}: held-out loss, from {before:.3f}\n")
        print(report.table({x: results[x] for x in runs if (x.model, x.method) == (model, method)}))


if __name__ == "__main__":
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    main()
