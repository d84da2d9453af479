"""`trace`, and the forward pass that it runs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muon_core import tracing
from muon_core.matrix import Matrix
from muon_core.routing import Param
from muon_core.tracing import Decision, Graph, Node, Op
from muon_torch import private
from muon_torch.describe import facts, layers
from muon_torch.placement import stand_ins
from muon_torch.tracing import state
from muon_torch.tracing.control import Unrolling, around_functions
from muon_torch.tracing.recorder import Recorder
from muon_torch.tracing.runner import Runner, WithoutInference

_GUESSED = (
    "trace made up the values of meta, fake or sharded tensors, and the forward pass failed on "
    "them ({}). Check the inputs, and give them real values. If the pass needs real weights, trace "
    "a small copy of the model that has them."
)


def trace(model: nn.Module, /, *inputs: Any, **keywords: Any) -> dict[str, str | Matrix]:
    """Returns the rules that follow from how a forward pass uses each parameter.

    The pass runs on shapes alone, so the model may be on the meta device, wrapped or sharded. If it
    asks for a value, it runs once more with whatever values there are. It leaves the model, its
    inputs and the random generators as they were, and talks to no other rank.

    Vectors get no rule and keep the default, as does a parameter that the pass does not use, or
    uses only inside a custom kernel.

    Args:
        model: The whole module, in the mode in which you train it. To trace another method than
            `forward`, wrap it in a module that calls that method, and train the wrapper.
        *inputs: What to call it with. A small batch will do.
        **keywords: The keywords of that call.

    Returns:
        A dict for the `rules` of `Muon` and `explain`, which you can print, edit and keep.

    Example:
        >>> model = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 32), nn.Linear(32, 9))
        >>> trace(model, torch.zeros(1, 4, dtype=torch.long))
        {'0.weight': 'adamw', '1.weight': 'muon', '2.weight': 'adamw'}
    """
    found = decisions(model, *inputs, **keywords)
    model = stand_ins.unflattened(model)
    known = facts.gather(model)
    params = layers.describe(model).items()
    return tracing.as_rules(
        found, [dataclasses.replace(p, facts=known.get(x, facts.NO_FACTS)) for x, p in params]
    )


def decisions(model: nn.Module, /, *inputs: Any, **keywords: Any) -> dict[str, Decision]:
    """Returns what `trace` decides, and why, for each parameter under its first name."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, and trace needs an nn.Module. To trace a "
            "function, call it from a module that holds its parameters."
        )
    model = stand_ins.unflattened(model)
    params = layers.describe(model)
    held = map(private.local, (*params, *state.tensors_in((inputs, keywords))))
    devices = [x.device for x in held if private.has_values(x)] or [torch.device("cpu")]
    with _plain_torch():
        graph, outputs = _record(model, params, (inputs, keywords), devices[0])
    if params and not any(node.op is Op.PARAMETER and node.users for node in graph.nodes):
        raise ValueError(
            "The forward pass used none of the model's parameters. If you train the model through "
            "another method, trace a module whose forward calls that method."
        )
    if params and not outputs:
        raise ValueError(
            "The forward pass returned no tensor that it had computed, so trace cannot find the "
            "heads. Have it return the predictions or the loss as tensors."
        )
    return tracing.decide(graph, outputs)


def _record(
    model: nn.Module, params: Mapping[Tensor, Param], arguments: Any, device: torch.device
) -> tuple[Graph, list[Node]]:
    with contextlib.suppress(Exception):  # If it was not for lack of values, it comes again.
        return _run(model, params, arguments, Runner(device, wants_values=False))
    runner = Runner(device, wants_values=True)
    try:
        return _run(model, params, arguments, runner)
    except Exception as error:
        if runner.has_guessed:
            raise ValueError(_GUESSED.format(f"{type(error).__name__}: {error}")) from error
        raise


def _run(
    model: nn.Module, params: Mapping[Tensor, Param], arguments: Any, runner: Runner
) -> tuple[Graph, list[Node]]:
    given = state.tensors_in(arguments, depth=3)
    recorder = Recorder(runner, makes_inputs=not given)
    with contextlib.ExitStack() as stack:
        stack.enter_context(state.preserved(model, arguments))
        stack.enter_context(state.seeded(runner.device))
        stack.callback(runner.restore)
        for x, param in params.items():
            recorder.declare([runner.replace(x, param.shape)], Op.PARAMETER, param.name)
        recorder.declare(map(runner.replace, given), Op.INPUT)
        inputs, keywords = private.map_tensors(runner.replace, arguments)
        for module in model.modules():
            for store in private.tensor_stores(module):
                for name, x in [*store.items()]:
                    if x is not None:
                        stack.callback(store.__setitem__, name, x)
                        store[name] = runner.replace(x)
            _keep_local(module)
            if not all(map(private.has_values, module.parameters(recurse=False))):
                private.pin(module)
        with recorder, WithoutInference(runner), Unrolling(), around_functions(recorder.apply):
            result = model(*inputs, **keywords)
        # A model may keep a result, such as its value estimate, as an attribute.
        outputs = recorder.made(state.tensors_in(result) + state.tensors_in(model, depth=0))
    return recorder.graph, outputs


def _keep_local(module: nn.Module) -> None:
    """Makes a module run as on one device. `state.preserved` undoes that."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        vars(module)["forward"] = module.module
    if isinstance(module, nn.SyncBatchNorm):
        module.training = False
    for hooks in private.forward_hooks(module):
        for key, hook in [*hooks.items()]:
            if getattr(getattr(hook, "func", hook), "__module__", "").startswith(
                "torch.distributed"
            ):
                del hooks[key]


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Turns off whatever would hide a product inside a compiled or a fused kernel."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.without_dispatch_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        for owner, name, value in (
            (backends.mkldnn, "enabled", False),
            (backends.cudnn, "enabled", False),
            (private.FAKE_LOG, "disabled", True),  # It reports each shape that it cannot infer.
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
