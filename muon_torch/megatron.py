"""Muon inside Megatron-Core's optimizer wrappers. Needs megatron-core 0.16."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import ConstantGradScaler, DynamicGradScaler
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.optimizer.optimizer import (
    ChainedOptimizer,
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from torch import nn

from muon_core.qk_clip import MaxLogits
from muon_core.routing import FROZEN, MUON
from muon_torch import private
from muon_torch.engine import Engine
from muon_torch.groups import routing
from muon_torch.optimizer import Muon
from muon_torch.placement.ddp import Replicas
from muon_torch.ranks import grid

__all__ = ["optimizer"]

_COPIES = "fp32_from_fp16_params"
_ONLY_ADAM = "use_distributed_optimizer", "use_precision_aware_optimizer", "optimizer_cpu_offload"


def optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[nn.Module],
    config_overrides: Any = None,
    pg_collection: ProcessGroupCollection | None = None,
    *,
    layer_wise: bool = False,
    max_logits: Callable[[], MaxLogits] | None = None,
    **options: Any,
) -> ChainedOptimizer:
    """Takes the place of Megatron's `get_megatron_optimizer`.

    ```py
    optimizer = muon_torch.megatron.optimizer(config, model_chunks)
    ```

    Args:
        config: It gives the rates, the weight decay, the Adam settings, the clip and the precision.
        model_chunks: This rank's parts of the model, each in Megatron's `DistributedDataParallel`.
        config_overrides: As for Megatron's function.
        pg_collection: As for Megatron's function.
        layer_wise: Whether each data-parallel rank keeps the state of only some parameters.
        max_logits: For `qk_clip`: called in each step, it returns what `Muon.step` takes.
        **options: Keywords of `muon_torch.Muon`, which override `config`.

    Raises:
        ValueError: For what Megatron's wrappers cannot do with another optimizer than Adam.
    """
    _check(config, layer_wise, max_logits, options)
    groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
    replicas = Replicas.of(model_chunks[0], options.pop("process_group", None))
    is_strict = options.pop("strict_rules", groups.pp.size() == 1)  # A stage has only some names.
    decays = {True: options.get("weight_decay"), False: options.get("adam_weight_decay")}
    adam = {"adam_b1": config.adam_beta1, "adam_b2": config.adam_beta2, "adam_eps": config.adam_eps}
    options = {"lr": config.lr, "no_decay": ()} | adam | options  # Its groups say what decays.

    muons = {False: _Muon(options, is_strict), True: _Muon(options | {"qk_clip": None}, False)}
    routed = muons[False].route(unwrap_model(list(model_chunks)))
    for param, shard in routed.shards.items():
        if grid.size(shard.group) > 1:  # Megatron's norm counts the others once, as copies.
            vars(param)["tensor_model_parallel"] = shard.dim is not None
    for group in private.megatron_groups(model_chunks, config, config_overrides):
        for is_muon in True, False:  # Every pipeline stage needs both halves, even if empty.
            decay = config.weight_decay if decays[is_muon] is None else decays[is_muon]
            fixed = {} if decays[is_muon] is None else {"start_wd": decay, "end_wd": decay}
            half = fixed | group | {"use_muon": is_muon, "weight_decay": group["wd_mult"] * decay}
            muons[group["is_expert_parallel"]].add_half(half, routed)
    if max_logits:
        muons[False].register_step_pre_hook(lambda _, x, __: (x, {"max_logits": max_logits()}))

    wrappers = []
    for muon in (muon for muon in muons.values() if muon.param_groups):
        muon._engine = Engine() if layer_wise else Engine(*replicas)
        wrappers.append(_wrapped(muon, config, is_plain=layer_wise))
    if layer_wise:
        chain = LayerWiseDistributedOptimizer(wrappers, config, groups, [_no_op] * len(wrappers))
    else:
        chain = ChainedOptimizer(wrappers)
    for wrapper in chain.chained_optimizers:
        is_expert = wrapper.optimizer is muons[True]
        wrapper.grad_stats_parallel_group = groups.tp_ep_pp if is_expert else groups.mp
        wrapper.tp_group = groups.expt_tp if is_expert else groups.tp
        # It would pair saved groups with ours by keys that do not tell them all apart.
        wrapper._filter_and_reorder_param_groups = lambda _, saved: saved
    return chain


class _Muon(Muon):
    """Starts with no groups, and saves what Megatron's distributed checkpoints can hold.

    They shard each array like its parameter. The groups and the count of steps come from the first
    rank alone, which has other parameters than later pipeline stages, and may have no experts.
    """

    _packs = True

    def __init__(self, options: dict[str, Any], is_strict: bool) -> None:
        super().__init__([{"params": []}], strict_rules=False, **options)
        self.param_groups, self._routes, self._steps = [], [], 0
        self._router = dataclasses.replace(self._router, strict=is_strict)

    def route(self, models: Sequence[nn.Module]) -> routing.Routed:
        """Routes this rank's parts of the model as one."""
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        (routed,) = routing.route([{"params": model}], self._router)
        self._router.check_globs(routing.spellings(x.param for x in routed.routes.values()))
        return routed

    def add_half(self, group: dict[str, Any], routed: routing.Routed) -> None:
        """Adds the parameters of one of Megatron's groups that have the rule in its `use_muon`."""
        routes = {x: routed.routes[x] for x in group["params"]}
        if frozen := [route.param.name for route in routes.values() if route.rule == FROZEN]:
            raise ValueError(
                f"{frozen[0]!r} has the rule 'frozen', but Megatron would still reduce and count "
                "its gradient. Call requires_grad_(False) on it before wrapping the model."
            )
        routes = {x: r for x, r in routes.items() if (r.rule == MUON) == group["use_muon"]}
        half = routed._replace(given=group | {"params": [*routes]}, routes=routes)
        self.add_param_group({"routed": half})

    def _run(self, inputs: dict[str, Any]) -> None:
        super()._run(inputs)
        self._steps += 1

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, and groups that count the steps and do not name their parameters."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            del group["param_names"]
            group["steps"] = self._steps
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned, on this rank or on the first."""
        groups = [dict(group) for group in state_dict["param_groups"]]
        steps = max(group.pop("steps", 0) for group in groups)
        state = {key: x and {"step": steps} | x for key, x in state_dict["state"].items()}
        super().load_state_dict({"state": state, "param_groups": groups})
        self._steps = steps


class _HalfPrecision(Float16OptimizerWithFloat16Params):
    """Numbers the groups of float32 copies, since a distributed checkpoint drops empty lists."""

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns Megatron's, with the copies in a dict."""
        saved = super().sharded_state_dict(*args, **kwargs)
        return saved | {_COPIES: {i: group for i, group in enumerate(saved[_COPIES]) if group}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads either kind of state."""
        if isinstance(copies := state_dict.get(_COPIES, {}), dict):
            copies = [copies[i] if x else [] for i, x in enumerate(self.float16_groups)]
        super().load_state_dict(state_dict | {_COPIES: copies})


def _wrapped(muon: Muon, config: OptimizerConfig, is_plain: bool) -> Any:
    """The layer-wise optimizer makes the float32 copies itself, once it has dealt them out."""
    if is_plain or not (config.fp16 or config.bf16):
        return FP32Optimizer(muon, config, _no_op)
    scaler = ConstantGradScaler(config.loss_scale) if config.loss_scale else None
    if config.fp16 and scaler is None:
        scales = config.initial_loss_scale, config.min_loss_scale, 2.0, 0.5
        scaler = DynamicGradScaler(*scales, config.loss_scale_window, config.hysteresis)
    return _HalfPrecision(muon, config, scaler, _no_op)


def _no_op(*_: Any) -> None:
    """Stands for Megatron's `init_state_fn`. The state is there whenever it is asked for."""


def _check(config: OptimizerConfig, layer_wise: bool, logits: Any, options: dict[str, Any]) -> None:
    for name in _ONLY_ADAM:
        if getattr(config, name):
            raise ValueError(
                f"Megatron's {name} works only with Adam. Turn it off. layer_wise=True divides the "
                "state among the data-parallel ranks, and offload_state=True moves it to the host."
            )
    if layer_wise and not config.bf16:
        raise ValueError(
            "Megatron's layer-wise optimizer has no loss scaling for fp16, and no distributed "
            "checkpoints for fp32. Use bf16, or leave out layer_wise."
        )
    if (logits is None) != (options.get("qk_clip") is None):
        raise ValueError(
            "Megatron's step takes no arguments, so qk_clip needs max_logits here: a function that "
            "returns each layer's largest logits. Give both, or neither."
        )
    if layer_wise and options.get("qk_clip"):
        raise ValueError(
            "layer_wise=True gives the projections of one layer to different ranks, which qk_clip "
            "cannot follow. Leave one of them out, or use Megatron's own qk_clip."
        )
    if "lr" in options:
        raise ValueError("Megatron's scheduler would replace lr. Set config.lr, and adam_lr here.")
    for name in (x for x in ("weight_decay", "adam_weight_decay") if callable(options.get(x))):
        raise ValueError(
            f"Megatron's scheduler would replace the function in {name}. Leave it out, and give "
            "that scheduler start_wd and end_wd."
        )
