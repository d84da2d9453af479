"""The notebooks run, their own assertions hold, and they can be read without running."""

import nbformat
import pytest

from tools.notebooks import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def assert_ran_cleanly(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not any(output.output_type == "error" for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)


@each_notebook
def test_a_notebook_is_stored_with_its_outputs(path):
    assert_ran_cleanly(nbformat.read(path, as_version=4))


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs(path):
    assert_ran_cleanly(execute(path))
