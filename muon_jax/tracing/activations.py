"""Recognises the functions that JAX spells in several primitives, such as GELU."""

from jax.extend.core import JaxprEqn

from muon_core.tracing import Node, Op, paths

# The functions of `jax.nn` and `jax.numpy` that a jaxpr keeps whole.
_CALLS = dict.fromkeys(
    ("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "silu", "hard_silu", "mish"), Op.RECTIFY
) | dict.fromkeys(("softplus", "log_sigmoid", "logaddexp", "clip", "log_softmax"), Op.ENTRYWISE)
_RESAMPLING = "_resize"  # That of `jax.image`.
_SQUASHING = ("logistic", "tanh", "erf", "erfc")
_DEPTH = 8  # The steps of GELU's longest spelling.


def of_call(eqn: JaxprEqn) -> Op | None:
    """Returns the operation of an equation that calls one of JAX's functions of one array."""
    if eqn.primitive.name != "jit" or not eqn.invars or len(eqn.outvars) != 1:
        return None
    first, *others, result = (getattr(x.aval, "shape", ()) for x in (*eqn.invars, *eqn.outvars))
    if eqn.params["name"] == _RESAMPLING and len(first) == len(result) and not others:
        return Op.RESIZE
    return _CALLS.get(eqn.params["name"]) if first == result and not any(others) else None


def of_primitive(name: str, operands: list[Node]) -> Op | None:
    """Returns the operation that a primitive completes, if it is the last step of one."""
    if name == "max" and any(_is_zero(paths.unarranged(x)) for x in operands):
        return Op.RECTIFY
    if name == "mul" and (_gates(*operands) or _gates(*operands[::-1])):
        return Op.RECTIFY
    if name == "div" and [paths.unarranged(x).op for x in operands] == [Op.EXP, Op.SUM]:
        return Op.EXP  # A softmax.
    return None


def _is_zero(x: Node) -> bool:
    return x.op is Op.CONSTANT and x.detail is not None and bool(x.detail == 0)


def _gates(gate: Node, x: Node) -> bool:
    """Says whether `gate` squashes the value that `x` is a multiple of, as in GELU and SiLU."""
    while x.op is Op.MULTIPLY and len(arrays := _arrays(x)) == 1:
        x = arrays[0]
    between, todo = [], [gate]
    for _ in range(_DEPTH):
        todo = [y for y in todo if y is not x]
        if any(y.op not in paths.ENTRYWISE for y in todo):
            return False
        between += todo
        todo = [operand for y in todo for operand in _arrays(y)]
    return not todo and any(y.detail in _SQUASHING for y in between)


def _arrays(x: Node) -> list[Node]:
    return [*dict.fromkeys(operand for operand in x.operands if operand.shape)]
