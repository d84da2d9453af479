"""Walks a jaxpr, and the jaxprs in its calls, loops and branches, into the core's graph."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from muon_core.tracing import Graph, Node, Op
from muon_jax.tracing import activations
from muon_jax.tracing.primitives import Primitives, shapes
from muon_jax.tracing.staging import Source, is_weight_type

# A loop's carry may start as a constant. The third round shows where that of the second goes.
_ROUNDS = 3


class Walk:
    """Builds the graph of one forward pass, whose arguments are the `sources`."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.graph, self._sources = Graph(), sources
        self._primitives = Primitives(self.graph)
        self._has_inputs = any(source.op is Op.INPUT for source in sources)
        self._constants: dict[int, tuple[Any, Node]] = {}

    def program(self, jaxpr: ClosedJaxpr) -> list[Node]:
        """Records the whole forward pass, and returns its results."""
        pairs = zip(self._sources, jaxpr.in_avals, strict=True)
        return self._call(jaxpr, [self._argument(source, aval) for source, aval in pairs])

    def _argument(self, source: Source, aval: Any) -> Node:
        """Records an array. One that is not trained may be a layer's only if it is a matrix."""
        if source.op is not Op.PARAMETER:
            return self.graph.add(source.op, (), aval.shape)
        if source.name is not None or (len(aval.shape) > 1 and is_weight_type(aval.dtype)):
            return self.graph.parameter(source.name, aval.shape)
        return self.graph.add(Op.CONSTANT, (), aval.shape)

    def _closed_over(self, value: Any, aval: Any) -> Node:
        """Records once a NumPy constant, a frozen JAX array, or the batch if there is no input."""
        if not aval.shape:
            return self.graph.add(Op.CONSTANT, (), (), value)
        if id(value) not in self._constants:
            op = Op.PARAMETER if isinstance(value, jax.Array | jax.Ref) else Op.CONSTANT
            node = self._argument(Source(op if self._has_inputs else Op.INPUT), aval)
            self._constants[id(value)] = value, node
        return self._constants[id(value)][1]

    def _call(self, jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        pairs = zip(jaxpr.constvars, consts, strict=True)
        nodes = {var: self._closed_over(value, var.aval) for var, value in pairs}
        nodes.update(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> Node:
            return self._closed_over(var.val, var.aval) if isinstance(var, Literal) else nodes[var]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [*map(read, eqn.invars)])
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        match eqn.primitive.name:
            case "scan":
                return self._scan(eqn, operands)
            case "while":
                return self._while(eqn, operands)
            case "cond":
                return self._cond(eqn, operands)
            case "shard_map":
                return self._shard_map(eqn, operands)
        if op := activations.of_call(eqn):
            return [
                self.graph.add(
                    op, operands[:1] if op is Op.RESIZE else operands, *shapes(eqn.outvars)
                )
            ]
        if (callee := _callee(eqn)) is not None:
            return self._call(callee, operands)
        return self._primitives.translate(eqn, operands)

    def _scan(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        graph, (first, carried) = self.graph, _scan_counts(eqn)
        fixed, carry, xs = operands[:first], operands[first:][:carried], operands[first + carried :]
        rounds = []
        for _ in range(max(1, min(_ROUNDS, eqn.params["length"]))):
            layer = [graph.select(x, 0) for x in xs]
            results = self._call(eqn.params["jaxpr"], [*fixed, *carry, *layer])
            carry = results[:carried]
            rounds.append([graph.reshape(y, (1, *y.shape)) for y in results[carried:]])
        stacks = zip(shapes(eqn.outvars[carried:]), *rounds, strict=True)
        return carry + [graph.add(Op.CONCATENATE, ys, shape) for shape, *ys in stacks]

    def _while(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        tested, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        carry = operands[tested + fixed :]
        for _ in range(_ROUNDS):
            self._call(eqn.params["cond_jaxpr"], operands[:tested] + carry)
            carry = self._call(eqn.params["body_jaxpr"], operands[tested:][:fixed] + carry)
        return carry

    def _cond(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        index, *arguments = operands
        self.graph.add(Op.DETACH, [index], ())  # Shows that the choice is used.
        branches = [self._call(branch, arguments) for branch in eqn.params["branches"]]
        return [
            xs[0] if len({*xs}) == 1 else self.graph.add(Op.CONCATENATE, xs, xs[0].shape)
            for xs in zip(*branches, strict=True)
        ]

    def _shard_map(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        body, resize = eqn.params["jaxpr"], self._primitives.resize
        results = self._call(body, [*map(resize, operands, shapes(body.invars))])
        return [*map(resize, results, shapes(eqn.outvars))]


def _scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many operands of a scan are fixed and how many carried. Newer JAX has a tree."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = eqn.params["ft_in"].unpack()
    return len(fixed), len(carried)


def _callee(eqn: JaxprEqn) -> Any:
    """Returns the jaxpr that an equation merely calls, as those of `jit` and `remat` do."""
    for found in _candidates(eqn):
        if isinstance(found, Jaxpr | ClosedJaxpr):
            inner = getattr(found, "jaxpr", found)
            sides = (inner.invars, eqn.invars), (inner.outvars, eqn.outvars)
            if all(shapes(own) == shapes(outer) for own, outer in sides):
                return found
    return None


def _candidates(eqn: JaxprEqn) -> list[Any]:
    if eqn.primitive.name == "call_hi_primitive":
        # Python defines it by other primitives. If those cannot be staged here, it stays unknown.
        with contextlib.suppress(Exception):
            expanded = functools.partial(eqn.primitive.to_lojax, **eqn.params)
            return [jax.make_jaxpr(expanded)(*(var.aval for var in eqn.invars))]
    return [eqn.params.get(key) for key in ("jaxpr", "call_jaxpr", "call")]
