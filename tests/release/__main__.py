"""Writes a release's fixtures: `python -m tests.release tests/data/release_N`.

Run it once, with that release's packages, whenever a stored format or the public surface has grown.
A folder that exists is never written again.
"""

import functools
import json
import pathlib
import sys

from tests.release import in_jax, in_torch, problem, rerouted, surface


def main(root):
    def folder(name):
        (root / name).mkdir(parents=True)
        return root / name

    root.mkdir()
    for config in problem.CONFIGS:
        in_jax.store(in_jax.Run(config), folder(f"jax_{config}"))
        in_torch.store(in_torch.Run, config, folder(f"torch_{config}"))
    for config in problem.ROUNDED:
        in_jax.store_nearest(config, root / f"jax_{config}")
        in_torch.store_nearest(config, root / f"torch_{config}")
    for routing, options in problem.ROUTINGS.items():
        for model in in_jax.MODELS:
            in_jax.store(in_jax.Rerouted(model, **options), folder(f"{routing}/{model}"))
        for model in rerouted.MODELS:
            kind = functools.partial(rerouted.TorchRun, **options)
            in_torch.store(kind, model, folder(f"{routing}/{model}"))
    for name in in_torch.PICKLED:
        in_torch.write_pickled(name, folder(f"torch_{name}"))
    in_torch.write_explanation(root)

    bits = {config: in_torch.exact_digests(config) for config in problem.EXACT_CONFIGS}
    assert bits == {config: in_jax.exact_digests(config) for config in bits}
    (root / "bits.json").write_text(json.dumps(bits, indent=1) + "\n")
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in surface.signatures().items()]
    (root / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (root / "flags.json").write_text(json.dumps(surface.flags()) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
