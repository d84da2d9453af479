"""The `muon-parity` command: do the installed twins agree, on this hardware and these versions?"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

# Threads that spin while they wait make small products many times slower on a busy CI machine.
# The libraries read these when they are loaded.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from muon_parity import mesh
from muon_parity.checks import CHECKS, Check

_REQUIREMENTS = {"jax": ("jax", "optax"), "torch": ("torch",)}
_PLATFORMS_WITHOUT_FLOAT64 = {"tpu", "mps"}
# The rows of `--quick`, by options and gradients. Each costs JAX a compilation of a few seconds.
_QUICK = {
    ("baseline", "gaussian"),
    ("baseline", "real"),
    ("ns_dtype=None", "real"),
    ("reproducible=True", "real"),
}


class _Row(NamedTuple):
    """A check, and on a mesh its layout and the type of JAX's axes."""

    check: Check
    layout: str = ""
    axis_type: str = ""

    @property
    def label(self) -> str:
        place = f"mesh {self.layout}, {self.axis_type}: " if self.layout else ""
        return place + self.check.label


def main(argv: Sequence[str] | None = None) -> int:
    """Prints the table, and returns 0 if all agree, 1 on a mismatch, 2 if nothing can be run."""
    args = _parser().parse_args(argv)
    if not (rows := _rows(args)):
        _parser().error(_why_no_rows(args))
    if args.mesh:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(mesh.SIZE))
    drivers = _drivers(args.only, args.torch_device)
    if not drivers:
        print("muon-parity: no twin is installed, so nothing was checked.", file=sys.stderr)
        return 2

    names = [driver.name for driver in drivers]
    if len(drivers) == 1:
        print(f"Comparing the {names[0]} twin with the float64 oracle only.")
    for driver in drivers:
        print(driver.describe())
    print(f"\nWorst relative error of an update, over {args.steps} steps at width {args.size}:\n")
    pairs = [" vs ".join(pair) for pair in itertools.combinations([*names, "oracle"], 2)]
    print(_line("options", "gradients", pairs, "limit", "result"))

    with contextlib.ExitStack() as stack:
        ranks = None
        if args.mesh and "torch" in names:
            from muon_parity.mesh.in_torch import Ranks

            ranks = stack.enter_context(contextlib.closing(Ranks()))
        verdicts = [
            _report(row, [_for_row(x, row, ranks) for x in drivers], args.size, args.steps)
            for row in rows
        ]
    ran = [verdict for verdict in verdicts if verdict is not None]
    print(f"\n{sum(ran)} of {len(ran)} checks passed.")
    return 2 if not ran else 0 if all(ran) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="muon-parity",
        description="Compare the installed Muon twins with each other and with a float64 oracle.",
        epilog="Exit status: 0 if all agree, 1 on a mismatch, 2 if nothing could be checked.",
    )
    parser.add_argument("--size", type=_width, default=128, help="matrix width (default: 128)")
    parser.add_argument("--steps", type=_count, default=5, help="steps per check (default: 5)")
    parser.add_argument("--only", choices=list(_REQUIREMENTS), help="check this twin alone")
    parser.add_argument("--torch-device", help="default: torch's accelerator, or else cpu")
    parser.add_argument("--quick", action="store_true", help="run only the main rows")
    parser.add_argument(
        "--match",
        action="append",
        metavar="TEXT",
        help="run the rows that have this text in their options or gradients; may be repeated",
    )
    parser.add_argument(
        "--mesh", action="store_true", help=f"add rows that are sharded over {mesh.SIZE} CPU ranks"
    )
    return parser


def _rows(args: argparse.Namespace) -> list[_Row]:
    def is_wanted(row: _Row) -> bool:
        text = f"{row.label} {row.check.gradients}".lower()
        is_main = (row.check.label, row.check.gradients) in _QUICK
        is_matched = any(word.lower() in text for word in args.match or [""])
        return is_matched and (is_main or not args.quick)

    sharded = [_Row(check, name, axes) for name, axes, check in mesh.CHECKS] if args.mesh else []
    return [*filter(is_wanted, [*map(_Row, CHECKS), *sharded])]


def _why_no_rows(args: argparse.Namespace) -> str:
    def would_do(**flags: bool) -> bool:
        return bool(_rows(argparse.Namespace(**vars(args) | flags)))

    words = " or ".join(map(repr, args.match))
    if would_do(mesh=True):
        return f"argument --mesh: only sharded rows have {words}. Add --mesh"
    if would_do(quick=False, mesh=True):
        also = "" if would_do(quick=False) else ", and add --mesh"
        return f"argument --quick: none of its rows has {words}. Leave --quick out{also}"
    return f"argument --match: no row has {words}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _width(text: str) -> int:
    if _count(text) % 2 or int(text) < 8:
        raise argparse.ArgumentTypeError(f"expected an even number of at least 8, got {text!r}")
    return int(text)


def _drivers(only: str | None, torch_device: str | None) -> list[Any]:
    """Imports the twins whose frameworks are installed, and says which are not."""
    drivers: list[Any] = []
    for twin in [only] if only else _REQUIREMENTS:
        if not all(importlib.util.find_spec(module) for module in _REQUIREMENTS[twin]):
            print(f"The {twin} twin is not installed; the extra muon-twins[{twin}] adds it.")
        elif twin == "jax":
            # By default JAX would take most of a GPU's memory before torch starts.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            from muon_parity.jax_driver import JaxDriver

            drivers.append(JaxDriver)
        else:
            from muon_parity.torch_driver import TorchDriver

            try:
                drivers.append(TorchDriver.on(torch_device))
            except ValueError as error:
                _parser().error(f"argument --torch-device: {error}")
    return drivers


def _for_row(driver: Any, row: _Row, ranks: Any) -> Any:
    """Returns the driver, or its like on the row's mesh."""
    if not row.layout:
        return driver
    if driver.name == "torch":
        return ranks.driver(mesh.LAYOUTS[row.layout])
    from muon_parity.mesh import in_jax

    return in_jax.driver(mesh.LAYOUTS[row.layout], row.axis_type)


def _report(row: _Row, drivers: Sequence[Any], size: int, steps: int) -> bool | None:
    """Runs a check and prints its row. Returns whether it passed, or None if it cannot run."""
    check = row.check
    cells, passed = ["-"] * (len(drivers) * (len(drivers) + 1) // 2), None
    platforms = {driver.platform() for driver in drivers}
    if check.needs_float64 and (lacking := platforms & _PLATFORMS_WITHOUT_FLOAT64):
        result = f"not run: no float64 on {', '.join(sorted(lacking))}"
    else:
        try:
            errors = check.errors(drivers, size, steps)
        except Exception as error:  # One broken option should not hide the other rows.
            passed, result = False, f"ERROR {type(error).__name__}: {error}"
        else:
            cells = [f"{error:.1e}" if error else "0" for error in errors.values()]
            passed = check.passes(errors)
            result = "ok" if passed else "MISMATCH"
    print(_line(row.label, check.gradients, cells, f"{check.limit:.0e}", result), flush=True)
    return passed


def _line(options: str, gradients: str, cells: Sequence[str], limit: str, result: str) -> str:
    errors = "".join(f"{cell:<17}" for cell in cells)
    return f"{options:<44} {gradients:<11}{errors}{limit:<7}{result}"


if __name__ == "__main__":
    sys.exit(main())
