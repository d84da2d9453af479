"""The manual's code runs, its links lead somewhere, and its API reference is current."""

import doctest
import importlib
import inspect
import re
import sys

import pytest

from tests.project.support import ROOT, run
from tools import api_reference

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "benchmarks/README.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script(markdown):
    """A page's ```python blocks, each line at its own number so that tracebacks fit the page."""
    lines, indent = [], None
    for line in markdown.splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            lines.append("")
        else:
            lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


def test_a_script_holds_the_python_blocks_and_nothing_else():
    page = (
        "# Title\n```python\na = 1\n```\n```py\nskipped\n```\n- Item\n  ```python\n  b = 2\n  ```"
    )
    assert script(page) == "\n\na = 1\n\n\n\n\n\n\nb = 2\n"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script(read(page)).strip()])
def test_the_code_samples_run(page, tmp_path):
    path = tmp_path / "samples.py"
    path.write_text(script(read(page)) + "\nprint('finished')\n", encoding="utf-8")
    assert run(sys.executable, path, cwd=tmp_path, PYTHONPATH=ROOT).endswith("finished\n")


@pytest.mark.slow
def test_the_examples_in_public_docstrings_run():
    names = {"jnp": "jax.numpy", "nn": "torch.nn", "optax": "optax", "torch": "torch"}
    frameworks = {name: importlib.import_module(module) for name, module in names.items()}
    runner = doctest.DocTestRunner(verbose=False)
    for module in map(api_reference.load, api_reference.MODULES):
        public = dict(api_reference.exports(module))
        for name, member in public.items():
            for example in doctest.DocTestFinder().find(member, name, globs=frameworks | public):
                runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


def anchors(path):
    """What GitHub makes of a page's headings."""
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
            path = (ROOT / page).parent / target if target else ROOT / page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append((page, target, anchor))
    assert broken == []


def test_docstrings_and_errors_name_pages_that_exist():
    texts = (path.read_text(encoding="utf-8") for path in ROOT.glob("muon_*/**/*.py"))
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert named <= set(PAGES)


@pytest.mark.parametrize("name", ["muon_jax.muon", "muon_torch.Muon"])
def test_the_options_page_names_every_keyword(name):
    module, _, member = name.partition(".")
    keywords = inspect.signature(getattr(importlib.import_module(module), member)).parameters
    named = re.findall(r"`(\w+)`", read("docs/options.md"))
    assert set(keywords) - set(named) == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\((docs/.*\.md)\) \|", read("README.md"), re.MULTILINE)
    assert sorted(listed) == [page for page in PAGES if page.startswith("docs/")]


def test_the_api_reference_is_current():
    assert read("docs/api.md") == api_reference.render(), "Run `make docs`."


def test_docstring_sections_become_markdown():
    docstring = """Adds.

    Args:
        x: The first,
            continued: here.
        **more: The rest.

    Example:
        >>> add(1)

        >>> add(2)
    """
    assert api_reference.markdown(docstring) == (
        "Adds.\n\n**Args**\n\n- `x`: The first,\n  continued: here.\n- `**more`: The rest.\n\n"
        "**Example**\n\n```pycon\n>>> add(1)\n\n>>> add(2)\n```"
    )
