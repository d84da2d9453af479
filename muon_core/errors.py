"""Messages that both twins raise, so that they use the same words."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32", "float64")

# What other optimizers call our options.
_FOREIGN = {
    "beta": "momentum",
    "betas": "adam_b1 and adam_b2",
    "b1": "adam_b1",
    "b2": "adam_b2",
    "ns_coeffs": "ns_coefficients",
    "mu_dtype": "momentum_dtype",
    "adjust_lr_fn": "scaling",
    "consistent_rms": "scaling",
    "weight_decay_mask": "no_decay",
    "layer_decay": "lr_scale",
    "muon_weight_dimension_numbers": "rules",
}

# The keywords behind the slots that have another name.
_ADDED_BY = {"master": "master_weights", "radius": "hyperball", "momentum_scale": "momentum_dtype"}

_P = ParamSpec("_P")
_T = TypeVar("_T")


def bad_value(name: str, value: Any, wanted: str) -> ValueError:
    """Returns the error for an option whose value is not what `wanted` describes."""
    return ValueError(f"{name}={value!r} is not valid. Use {wanted}.")


def bad_schedule(name: str, value: Any) -> ValueError:
    """Returns the error for a schedule that gave something other than a number."""
    return ValueError(f"The schedule of {name} returned {value!r}. Make it return one real number.")


def check_choice(name: str, value: Any, choices: Iterable[str | None]) -> None:
    """Raises unless `value` is one of `choices`."""
    choices = tuple(choices)
    if not (isinstance(value, str | None) and value in choices):
        raise bad_value(name, value, "one of " + ", ".join(map(repr, choices)))


def nearest(word: str, candidates: Iterable[str]) -> str:
    """Lists the few candidates most like `word`."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(candidates), 3, 0))) or "none"


def unknown_option(name: str, value: Any, known: Iterable[str]) -> str:
    """Returns the message for a keyword that is not in `known`."""
    close = _FOREIGN.get(name) or next(iter(difflib.get_close_matches(name, list(known), 1)), None)
    remedy = f"Did you mean {close}?" if close else "Remove it; docs/options.md lists the options."
    return f"Unknown option {name}={value!r}. {remedy}"


def explains_unknown_options(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes `function` answer a misspelt keyword with the right spelling."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for name, value in kwargs.items():
            if name not in known:
                raise TypeError(unknown_option(name, value, known))
        return function(*args, **kwargs)

    return checked


def check_array(what: str, dtype: str, sparse: bool = False) -> None:
    """Raises unless the array that `what` describes is dense and of a real floating type."""
    if sparse:
        raise ValueError(
            f"{what} is sparse, and Muon needs dense arrays. Make it dense, or give the parameter "
            "the rule 'frozen' and train it with another optimizer."
        )
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{what} has dtype {dtype}, and Muon needs one of {', '.join(FLOAT_DTYPES)}. Convert "
            "it, or give the parameter the rule 'frozen'."
        )


def check_matrices(shape: Sequence[int], dtype: str, sparse: bool) -> None:
    """Raises unless `orthogonalize` can take an array like this."""
    if sparse or dtype not in FLOAT_DTYPES or len(shape) < 2:
        raise ValueError(
            f"x is a {'sparse ' * sparse}{dtype} array of shape {tuple(shape)}. Give orthogonalize "
            "a dense, real floating-point array with at least two axes."
        )


def state_misfit(problems: Sequence[str]) -> ValueError:
    """Returns the error for a state that belongs to other parameters or options."""
    return ValueError(
        "The optimizer state does not fit the parameters:\n  "
        + "\n  ".join(problems)
        + "\nUse the model, rules and options that the state was made with, or start a new state."
    )


def compare_state(
    name: str, expected: dict[str, tuple[int, ...]], found: dict[str, tuple[int, ...]]
) -> list[str]:
    """Lists how one parameter's state differs from what it should be, given shapes by slot."""
    problems = [
        f"{name!r} lacks its {slot}{_source(slot)}" for slot in expected if slot not in found
    ]
    for slot, shape in found.items():
        if slot not in expected:
            problems.append(f"{name!r} has a {slot} that it should not have{_source(slot)}")
        elif shape != expected[slot]:
            problems.append(f"{name!r} has a {slot} of shape {shape}, not {expected[slot]}")
    return problems


def _source(slot: str) -> str:
    return f" (from the keyword {_ADDED_BY[slot]})" if slot in _ADDED_BY else ""
