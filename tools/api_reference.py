"""Writes docs/api.md from the public docstrings. Run it with `make docs`."""

import importlib.util
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

os.environ.setdefault("KERAS_BACKEND", "jax")  # Keras would otherwise import TensorFlow.

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
    "muon_jax",
    "muon_jax.compat",
    "muon_jax.interop",
    "muon_jax.keras",
    "muon_torch",
    "muon_torch.compat",
    "muon_torch.interop",
    "muon_torch.hf",
    "muon_torch.megatron",
    "muon_parity",
)
_WIDTH = 100
_SECTION = re.compile(r"^([A-Z][\w ]*):\n((?:    .*\n|\n(?=    ))+)", re.MULTILINE)
_LISTS = ("Args", "Attributes", "Keyword Args", "Raises", "Warns")


def render() -> str:
    """Returns the whole page."""
    modules = [*map(load, MODULES)]
    parts = [
        "# API reference",
        "`make docs` builds this page from the docstrings, so make changes there.",
        "\n".join(_contents(module) for module in modules),
    ]
    first_name: dict[Any, str] = {}
    for module in modules:
        parts += [f"## `{module.__name__}`", markdown(module.__doc__ or "")]
        for name, member in exports(module):
            title = f"{module.__name__}.{name}"
            parts.append(f"### `{title}`")
            if not (package := member.__module__.partition(".")[0]).startswith("muon_"):
                parts.append(f"The one from `{package}`, which documents it.")
            elif (first := first_name.setdefault(member, title)) == title:
                parts += _describe(name, member)
            else:
                parts.append(f"The same as [`{first}`]({_anchor(first)}).")
    return "\n\n".join(parts) + "\n"


def load(name: str) -> ModuleType:
    """Imports a module. Megatron is not in the main environment, so mocks stand in for it."""
    spec: Any = importlib.util.find_spec(name)
    source = Path(spec.origin).read_text("utf-8")
    if not (needed := re.findall(r"^from (megatron\S*) import", source, re.MULTILINE)):
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, dict.fromkeys(needed, mock.MagicMock())):
        spec.loader.exec_module(module)
    return module


def markdown(docstring: str) -> str:
    """Turns the sections of a Google docstring into lists, code blocks and paragraphs."""
    return _SECTION.sub(_section, inspect.cleandoc(docstring) + "\n").strip()


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if title in _LISTS:
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        body = re.sub(r"^    ", "  ", body, flags=re.MULTILINE)
    elif body.startswith(">>>"):
        body = f"```pycon\n{body}```\n"
    return f"**{title}**\n\n{body}"


def exports(module: ModuleType) -> list[tuple[str, Any]]:
    """The functions and classes in `__all__`, or without one the module's own public ones."""
    own = [
        name
        for name, member in vars(module).items()
        if getattr(member, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    members = [(name, getattr(module, name)) for name in getattr(module, "__all__", own)]
    return [(name, member) for name, member in members if callable(member)]


def _describe(name: str, member: Any) -> Iterator[str]:
    """The signature and docstring, then those of the public methods that a class documents."""
    if not member.__doc__:
        raise ValueError(f"{name} is public and has no docstring.")
    yield _signature(name, member)
    yield markdown(member.__doc__)
    # `Muon` keeps some of its methods in a base class that is not public.
    bases = [
        x for x in getattr(member, "__bases__", ()) if x.__module__ == "muon_torch.groups.optimizer"
    ]
    owners = (*bases, member) if inspect.isclass(member) else ()
    for method, function in (item for owner in owners for item in vars(owner).items()):
        if inspect.isfunction(function) and function.__doc__ and not method.startswith("_"):
            yield f"#### `{name}.{method}`"
            yield from _describe(method, function)


def _signature(name: str, member: Any) -> str:
    """Leaves out annotations, whose spelling changes with the frameworks' versions."""
    parameters = inspect.signature(member).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    call = name + re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(bare)))
    unbroken = re.sub(r" (?=[-\d])", "\0", call)  # A tuple of numbers stays on one line.
    lines = textwrap.fill(unbroken, _WIDTH, subsequent_indent="    ").replace("\0", " ")
    return f"```text\n{lines}\n```"


def _contents(module: ModuleType) -> str:
    links = (f"[`{n}`]({_anchor(f'{module.__name__}.{n}')})" for n, _ in exports(module))
    return f"- `{module.__name__}`: {', '.join(links)}"


def _anchor(title: str) -> str:
    return "#" + title.lower().replace(".", "")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
