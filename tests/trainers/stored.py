"""What the releases stored inside other people's trainers. `write_stored` wrote it."""

import pathlib
import tarfile

DATA = pathlib.Path(__file__).parents[1] / "data"
FOLDER = DATA / "release_2" / "trainers"
STEPS = 2  # How far each run had come.
# From the third release on. These fill every column of `adam_form.COLUMNS`.
NEURONS = {"normuon": True, "momentum_dtype": "int8", "hyperball": True}


def unpack(name, folder):
    """Unpacks a checkpoint into `folder`, and returns that."""
    source = DATA / "release_3" / "trainers" if name.endswith("neurons") else FOLDER
    with tarfile.open(source / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
