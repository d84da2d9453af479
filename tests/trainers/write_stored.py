"""Writes a release's checkpoints: `python -m tests.trainers.write_stored FOLDER`.

Run it once, with that release's packages and the trainers on the path. FOLDER must not exist.
"""

import os
import pathlib
import sys
import tarfile
import tempfile

from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial, fsdp1_trial, stored, test_keras, zero_trial


def write_zero(folder):
    os.chdir(folder)  # A checkpoint may record the path that it was given.
    for name, case in zero_trial.STORED.items():
        engine, _ = zero_trial.build(case)
        for number in range(stored.STEPS):
            zero_trial.step(engine, number)
        engine.save_checkpoint(name)


def write_fsdp1(folder):
    os.chdir(folder)
    for name, (views, options) in fsdp1_trial.STORED.items():
        model = fsdp1_trial.wrap(views)
        optimizer = flat_trial.muon(model, **options)
        fsdp1_trial.advance(model, optimizer, range(stored.STEPS))
        fsdp1_trial.save_sharded(model, optimizer, name)


def write_keras(folder):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from muon_jax.keras import Muon

    for name, rules in test_keras.STORED.items():
        optimizer = Muon(0.02, **test_keras.OPTIONS, **({"rules": rules} if rules else {}))
        model = test_keras.network(keras, optimizer, **test_keras.NARROW_HEAD)
        test_keras.fit(model, slice(6 * stored.STEPS))
        model.save(folder / f"{name}.keras")


def pack(checkpoint, folder):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name.endswith(".py") else member  # DeepSpeed's converters.

    with tarfile.open(folder / f"{checkpoint.name}.tar.xz", "w:xz") as archive:
        archive.add(checkpoint, ".", filter=anonymous)


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        run_on_ranks(write_zero, 2, scratch)
        run_on_ranks(write_fsdp1, 3, scratch)
        for checkpoint in pathlib.Path(scratch).iterdir():
            pack(checkpoint, folder)
    write_keras(folder)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
