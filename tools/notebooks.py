"""Runs the notebooks, or those named, and stores their outputs. Run it with `make notebooks`."""

import sys
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """Runs a notebook from top to bottom in a fresh kernel, and returns it with its outputs."""
    notebook = nbformat.read(path, as_version=4)
    return nbclient.execute(
        notebook, cwd=str(path.parent), timeout=900, record_timing=False, coalesce_streams=True
    )


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        print(f"Running {path.name}", flush=True)
        nbformat.write(execute(path), path)
