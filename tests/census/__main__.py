"""Routes real architectures with no rules, and prints what an independent judge makes of it.

Name a half first, development or held_out, for the models that `trace` judges. Without one these
are the models of Transformers, timm, diffusers and torchvision, judged by their layers and source.
"""

import argparse
import dataclasses
import gc
import json
from pathlib import Path

from tests.census import halves

parser = argparse.ArgumentParser(prog="python -m tests.census", description=__doc__)
parser.add_argument("names", nargs="*", help="such as: timm mixtral, or: development peft/lora")
parser.add_argument("--shard", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
parser.add_argument("--json", type=Path, help="a file for the result of each model")
args = parser.parse_args()
shard = slice(args.shard[0], None, args.shard[1])


def check(unknown):
    if unknown:
        parser.error(f"not in the census: {', '.join(unknown)}")


def by_source(*names):
    from tests.census import report, zoo

    check([name for name in names if not zoo.names([name])])
    unbuilt = {}
    specimens = zoo.specimens(zoo.names(names)[shard], unbuilt)
    results = [report.examine(x.name, x.model, x.axes) for x in specimens]
    return results, report.render(results, unbuilt)


def by_trace(half, *names):
    from tests.census.traced import judge, report

    specimens = dict(halves.specimens(half, names))
    check([name for name in names if name not in [*specimens, *halves.libraries(half)]])
    results = [judge.examine(*item) for item in list(specimens.items())[shard]]
    return results, report.render(half, results)


gc.set_threshold(100_000)  # Collections would keep walking the libraries' millions of objects.
results, text = (by_trace if set(args.names[:1]) & set(halves.HALVES) else by_source)(*args.names)
print(text)
if args.json:
    args.json.write_text(json.dumps([dataclasses.asdict(result) for result in results]))
