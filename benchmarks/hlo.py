"""Counts what one device does in a compiled JAX program, by reading its optimized HLO.

`Compiled.cost_analysis` counts a loop body once and says nothing about collectives, so it cannot
compare two sharded optimizers. This module walks the program's call graph instead:

    cost = measure(jax.jit(step).lower(*arguments).compile())
"""

import dataclasses
import math
import re
from collections import Counter

import jax

_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"
_GPU_PRODUCT = re.compile(r"triton_kernel_call|__cublas|gemm_fusion")
_NAME = re.compile(r"%([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Cost:
    """One run of a program, on its busiest device.

    Attributes:
        flops: Two for each multiply-add of a matrix product. A conditional counts as its costliest
            branch, so with several conditionals this is an upper bound.
        collectives: How often each kind of collective runs, such as `{"all-to-all": 2}`.
        bytes_moved: The collectives' payloads: the input or the output of each, whichever is
            larger, including the part that stays on the device.
        temp_bytes: The memory that the compiler reserves beyond arguments and results.
    """

    flops: int = 0
    collectives: Counter[str] = dataclasses.field(default_factory=Counter)
    bytes_moved: int = 0
    temp_bytes: int = 0

    @property
    def collective_count(self) -> int:
        """The number of collectives run, of any kind."""
        return self.collectives.total()


def measure(compiled: jax.stages.Compiled) -> Cost:
    """Returns the cost of a program compiled for CPU or TPU.

    Raises:
        ValueError: If the program does work that cannot be counted: products or collectives in a
            loop of unknown length, or a product hidden in a library call.
    """
    text, memory = compiled.as_text(), compiled.memory_analysis()
    if text is None or memory is None:
        raise ValueError("This back end does not show its compiled programs.")
    program = _Program(text)
    return dataclasses.replace(program.cost(program.entry), temp_bytes=memory.temp_size_in_bytes)


def gpu_traffic(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that a GPU program without loops reads and writes, but in its products.

    It is an upper bound, since a kernel counts all of an operand even if it reads only a part.
    """
    program, total = _Program(compiled.as_text() or ""), 0
    for op in program.computations[program.entry]:
        if op.opcode in ("while", "conditional", "call"):
            raise ValueError(f"{op.name} hides kernels that cannot be counted.")
        if op.opcode not in _FREE and not _GPU_PRODUCT.search(op.attributes):
            operands = (program.instructions[name] for name in _NAME.findall(op.arguments))
            total += sum(sum(x.sizes) for x in (op, *operands))
    return total


@dataclasses.dataclass(frozen=True)
class _Instruction:
    """One line of HLO: `%name = type opcode(arguments), attributes`."""

    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def shapes(self) -> list[list[int]]:
        """The shape of each array in the result."""
        return [_integers(dims) for _, _, dims in _ARRAY.findall(self.type)]

    @property
    def sizes(self) -> list[int]:
        """The bytes of each array in the result."""
        arrays = _ARRAY.findall(self.type)
        return [int(bits or 8) * math.prod(_integers(dims)) // 8 for _, bits, dims in arrays]

    def attribute(self, key: str) -> str:
        """Returns the text of an attribute, or "" if it is absent."""
        found = re.search(rf", {key}=(\{{[^}}]*\}}|[^,\s]+)", self.attributes)
        return found[1] if found else ""

    def callees(self, *keys: str) -> list[str]:
        """Returns the computations that these attributes name."""
        return [name for key in keys for name in _NAME.findall(self.attribute(key))]


class _Program:
    """The computations of an HLO module, and what each costs."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[_Instruction]] = {}
        self.instructions: dict[str, _Instruction] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations[header[2]] = []
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                self.instructions[found[1]] = _Instruction(*found.groups())
                body.append(self.instructions[found[1]])

    def cost(self, computation: str) -> Cost:
        """Returns the cost of one call of a computation."""
        return _total([self._cost_of(op) for op in self.computations[computation]])

    def _cost_of(self, op: _Instruction) -> Cost:
        if op.opcode == "dot":
            lhs = self._operands(op)[0].shapes[0]
            inner = math.prod(lhs[i] for i in _integers(op.attribute("lhs_contracting_dims")))
            return Cost(flops=2 * math.prod(op.shapes[0]) * inner)
        if op.opcode == "convolution":
            lhs, rhs = (operand.shapes[0] for operand in self._operands(op))
            return Cost(flops=_convolution_flops(op, lhs, rhs))
        if (kind := op.opcode.removesuffix("-start")) in _COLLECTIVES:
            return Cost(collectives=Counter([kind]), bytes_moved=self._payload(op))
        if op.opcode == "while":
            body = self.cost(*op.callees("body"))
            return body if body == Cost() else _total([body] * self._trip_count(op))
        if op.opcode == "conditional":
            branches = op.callees("branch_computations", "true_computation", "false_computation")
            return _costliest([self.cost(branch) for branch in branches])
        if op.opcode in ("fusion", "call", "async-start"):
            return self.cost(*op.callees("calls", "to_apply"))
        if re.search("matmul|gemm", op.attribute("custom_call_target"), re.IGNORECASE):
            raise ValueError(f"Cannot count the product inside the library call {op.name}.")
        return Cost()

    def _operands(self, op: _Instruction) -> list[_Instruction]:
        return [self.instructions[name] for name in _NAME.findall(op.arguments)]

    def _payload(self, op: _Instruction) -> int:
        sent = sum(size for operand in self._operands(op) for size in operand.sizes)
        if op.opcode == "all-gather-start":  # Its result holds the inputs, then the outputs.
            return sum(op.sizes) - sent
        return sum(op.sizes) if op.opcode == "all-gather" else sent

    def _trip_count(self, loop: _Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        # The TPU compiler drops that note. JAX's static loops count up by one to a constant.
        test = self.computations[loop.callees("condition")[0]][-1]
        if test.attribute("direction") == "LT":
            counter, limit = self._operands(test)
            if counter.opcode == "get-tuple-element":
                start = self._operands(self._operands(loop)[0])[int(counter.attribute("index"))]
                while start.opcode == "copy":
                    (start,) = self._operands(start)
                if start.opcode == limit.opcode == "constant":
                    return int(limit.arguments) - int(start.arguments)
        raise ValueError(f"Cannot count the work in {loop.name}: its trip count is not static.")


def _convolution_flops(op: _Instruction, lhs: list[int], rhs: list[int]) -> int:
    """Counts a convolution, which is how a TPU spells every product.

    Batch axes become spatial axes, dilated or padded so that few taps of the window meet data.
    Only those taps are work.
    """
    lhs_axes, rhs_axes, out_axes = re.split("_|->", op.attribute("dim_labels"))
    window = {
        key: value.split("x")
        for key, value in re.findall(r"(\w+)=([^ }]+)", op.attribute("window"))
    }
    out = op.shapes[0]
    flops = 2 * out[out_axes.index("b")] * out[out_axes.index("f")] * rhs[rhs_axes.index("i")]
    for axis in range(len(out) - 2):
        taps, stride, spread, tap_spread = (
            int(window[key][axis]) if key in window else 1
            for key in ("size", "stride", "lhs_dilate", "rhs_dilate")
        )
        padding = int(window["pad"][axis].split("_")[0]) if "pad" in window else 0
        data = range(padding, padding + lhs[lhs_axes.index(str(axis))] * spread, spread)
        flops *= sum(
            position * stride + tap * tap_spread in data
            for position in range(out[out_axes.index(str(axis))])
            for tap in range(taps)
        )
    return flops


def _total(costs: list[Cost]) -> Cost:
    collectives: Counter[str] = Counter()
    for cost in costs:
        collectives.update(cost.collectives)
    return Cost(sum(c.flops for c in costs), collectives, sum(c.bytes_moved for c in costs))


def _costliest(costs: list[Cost]) -> Cost:
    chattiest = max(costs, key=lambda cost: cost.bytes_moved)
    return dataclasses.replace(chattiest, flops=max(cost.flops for cost in costs))


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
