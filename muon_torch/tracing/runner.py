"""Runs each operator of a trace with as little arithmetic as it can, and undoes its writes."""

import re
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from muon_torch import private

_STATISTICS = ("running_mean", "running_var")  # Batch norms write them without saying so.


class Operator(NamedTuple):
    """A call of an operator, also with its arguments `named`, and the tensors that it writes."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    named: dict[str, Any]
    written: list[Tensor]

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> "Operator":
        """Reads the operator's schema."""
        named, written = private.bind(func, args, kwargs)
        if func.namespace == "c10d":
            written = [*named][:1]
        elif torch.Tag.inplace_view in getattr(func, "tags", ()):
            written = []
        return cls(func, args, kwargs, named, tensors([named[name] for name in written]))

    @property
    def name(self) -> str:
        """Its name, which is the same for the variants that write in place or copy a view."""
        return re.sub(r"_$|(?<!_to)(?<!index)_copy$", "", self.func.__name__.partition(".")[0])

    @property
    def is_custom(self) -> bool:
        """Whether it is unknown to torch itself."""
        return self.func.namespace not in ("aten", "c10d", "_c10d_functional")


class Runner:
    """Computes what has values, such as a mask, and only the shape of anything else.

    At first the parameters have no values, and so no activation has any. With `wants_values`, those
    that have values keep them, and a product with any other gives noise, so that a model can branch
    on it.

    Attributes:
        device: Where tensors go that have no real device.
        has_guessed: Whether some values were made up.
    """

    def __init__(self, device: torch.device, wants_values: bool) -> None:
        self.has_guessed = False
        self.device, self._wants_values = device, wants_values
        self._mode = private.fake_mode()
        self._stand_ins: Any = WeakIdKeyDictionary()
        self._fresh: Any = weakref.WeakSet()  # The storages that the pass has made.
        self._stale: Any = weakref.WeakSet()  # Real ones to which it has written no real values.
        self._saved: list[tuple[Tensor, Tensor]] = []

    def replace(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns a stand-in for an input or a buffer, or for a parameter of this whole `shape`."""
        if x in self._stand_ins:
            return self._stand_ins[x]
        is_parameter, shape = shape is not None, x.shape if shape is None else shape
        is_whole = private.has_values(x) and not isinstance(x, DTensor) and x.shape == shape
        device = x.device if private.has_values(private.local(x)) else self.device
        if is_whole and (self._wants_values or not is_parameter):
            if x.is_inference():  # Autograd refuses it, but not a copy.
                made = x.detach().clone()
            elif type(x) in (Tensor, nn.Parameter):
                made = x.data
            else:
                return x
        else:
            with self._mode:
                made = torch.empty(shape, dtype=x.dtype, device=device)
            if self._wants_values and not (is_parameter and len(shape) > 1):
                made = self._guess(made)
        made.requires_grad_(x.requires_grad)
        if is_parameter:
            made = nn.Parameter(made, x.requires_grad)
        if not isinstance(x, DTensor | private.FakeTensor):
            vars(made).update(vars(x))
        self._stand_ins[x] = made
        return made

    def stand_in(self, x: Tensor) -> Tensor:
        """Returns what takes the place of an operand, however the model has got hold of it."""
        is_foreign = x.is_meta or getattr(x, "fake_mode", self._mode) is not self._mode
        return self.replace(x) if is_foreign else self._stand_ins.get(x, x)

    def run(self, operator: Operator) -> Any:
        """Returns what the model is to see as the result of a call."""
        func, args, kwargs = operator[:3]
        if func.namespace == "c10d":  # Other ranks may not be tracing.
            return private.skipped_collective(func, args)
        if kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": self.device}
        operands = tensors((args, kwargs))
        is_view = getattr(func, "is_view", False)
        lacking = [x for x in operands if not private.has_values(x) or self._is_stale(x, is_view)]
        if not lacking and func.namespace != "_c10d_functional":
            return self._compute(operator, args, kwargs)
        try:
            result = self._infer(operator, args, kwargs)
        except Exception:
            if not self._wants_values:
                raise
            args, kwargs = private.map_tensors(self._guess, (args, kwargs))
            return self._compute(operator, args, kwargs)
        if self._wants_values and len(lacking) < len(operands) and not operator.written:
            return private.map_tensors(self._guess, result)
        return result

    def restore(self) -> None:
        """Undoes the writes to tensors that are older than the pass."""
        for x, values in reversed(self._saved):
            x.data.copy_(values)

    def _compute(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        for x in operator.written + tensors([*map(operator.named.get, _STATISTICS)]):
            if private.has_values(x) and (storage(x) is None or storage(x) not in self._fresh):
                self._saved.append((x, x.clone()))
        result = operator.func(*args, **kwargs)
        old = {storage(x) for x in tensors((args, kwargs))} | {None}
        self._fresh.update({storage(x) for x in tensors(result)} - old)
        return result

    def _infer(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator on fake tensors, and leaves the real ones as they are."""
        real: dict[int, Tensor] = {}

        def faked(x: Tensor) -> Tensor:
            if not private.has_values(x):
                return x
            fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            real[id(fake)] = x
            return fake

        if any(x.layout is not torch.strided or x.is_nested for x in tensors((args, kwargs))):
            raise NotImplementedError("A sparse or nested tensor needs its values.")
        with self._mode:
            args, kwargs = private.map_tensors(faked, (args, kwargs))
            is_grouped = operator.name == "_grouped_mm" and args[0].ndim < args[1].ndim
            # Torch infers that one only for the types and sizes that a GPU takes.
            result = args[0] @ args[1][0] if is_grouped else operator.func(*args, **kwargs)
        if not self._wants_values:
            self._stale.update(storage(x) for x in operator.written if private.has_values(x))
        return private.map_tensors(lambda x: real.get(id(x), x), result)

    def _is_stale(self, x: Tensor, is_view: bool) -> bool:
        return not is_view and storage(x) is not None and storage(x) in self._stale

    def _guess(self, x: Tensor) -> Tensor:
        """Gives a fake tensor values that suit most uses, as a mask, a length or a logarithm's."""
        if private.has_values(x):
            return x
        self.has_guessed = True
        layout = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        made = torch.ones_like(layout, device=x.device)
        self._fresh.add(storage(made))
        return made.uniform_(0.1, 1) if x.is_floating_point() and x.itemsize > 1 else made


class WithoutInference(TorchFunctionMode):
    """Replaces what was made in inference mode, such as a cached table, before autograd sees it."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(x.is_inference() for x in tensors((args, kwargs))):
            with private.without_dispatch_modes():
                args, kwargs = private.map_tensors(self._ordinary, (args, kwargs))
        return func(*args, **kwargs or {})

    def _ordinary(self, x: Tensor) -> Tensor:
        return self._runner.replace(x) if x.is_inference() else x


def tensors(tree: Any) -> list[Tensor]:
    """Lists the tensors in nested lists, tuples and dicts."""
    return [x for x in private.leaves(tree) if isinstance(x, Tensor)]


def storage(x: Tensor) -> torch.UntypedStorage | None:
    """Returns what a tensor shares with its views, if it is a dense one."""
    return x.untyped_storage() if x.layout is torch.strided else None
