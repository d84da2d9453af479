"""What the second release stored inside other people's trainers. `write_stored` wrote it."""

import pathlib
import tarfile

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "release_2" / "trainers"
STEPS = 2  # How far each run had come.


def unpack(name, folder):
    """Unpacks a checkpoint into `folder`, and returns that."""
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
