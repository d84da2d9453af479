"""Muon inside Megatron-Core's optimizer wrappers. Needs megatron-core 0.16."""

from collections.abc import Sequence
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

from muon_core.routing import FROZEN, MUON, Router
from muon_torch import private
from muon_torch.engine import Engine
from muon_torch.groups import routing
from muon_torch.optimizer import Muon
from muon_torch.placement.ddp import Replicas

__all__ = ["optimizer"]


def optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[nn.Module],
    config_overrides: Any = None,
    pg_collection: ProcessGroupCollection | None = None,
    *,
    layer_wise: bool = False,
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
        **options: Keywords of `muon_torch.Muon`, which override `config`.

    Raises:
        ValueError: For what Megatron's wrappers cannot do with another optimizer than Adam.
    """
    _check(config, layer_wise, options)
    groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
    replicas = Replicas.of(model_chunks[0], options.pop("process_group", None))
    adam = {"adam_b1": config.adam_beta1, "adam_b2": config.adam_beta2, "adam_eps": config.adam_eps}
    decay = dict.fromkeys(("weight_decay", "adam_weight_decay"), config.weight_decay)
    # A pipeline stage has only a part of the model, and Megatron's groups say what does not decay.
    options = {"lr": config.lr, "strict_rules": False, "no_decay": ()} | adam | decay | options
    halves = _halves(config, model_chunks, config_overrides, options)
    wrappers = []
    for is_expert, norm_group in (False, groups.mp), (True, groups.tp_ep_pp):
        if own := [group for group in halves if group["is_expert_parallel"] == is_expert]:
            keywords: dict[str, Any] = options | {"qk_clip": None} if is_expert else options
            muon = _Muon(own, **keywords)
            muon._engine = Engine() if layer_wise else Engine(*replicas)
            wrappers.append(_wrapped(muon, config, is_plain=layer_wise))
            wrappers[-1].grad_stats_parallel_group, wrappers[-1].tp_group = norm_group, groups.tp
    if layer_wise:
        return LayerWiseDistributedOptimizer(wrappers, config, groups, [_no_op] * len(wrappers))
    return ChainedOptimizer(wrappers)


class _Muon(Muon):
    """Saves what Megatron's distributed checkpoints can hold.

    They shard each array like its parameter, and give all pipeline stages the groups of the first.
    """

    _packs = True

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups, without the names of their parameters."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            del group["param_names"]
        return saved


def _halves(
    config: OptimizerConfig, chunks: Sequence[nn.Module], overrides: Any, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """Splits each of Megatron's groups by rule. Every pipeline stage needs both, even if empty."""
    models = unwrap_model(list(chunks))
    model = models[0] if len(models) == 1 else nn.ModuleList(models)
    router = Router.of(options.get("rules"), strict=False)
    (routed,) = routing.route([{"params": model}], router)
    halves = []
    for group in private.megatron_groups(chunks, config, overrides):
        routes = {x: routed.routes[x] for x in group["params"]}
        if frozen := [route.param.name for route in routes.values() if route.rule == FROZEN]:
            raise ValueError(
                f"{frozen[0]!r} has the rule 'frozen', but Megatron would still reduce and count "
                "its gradient. Call requires_grad_(False) on it before wrapping the model."
            )
        decay = group["wd_mult"] * options["weight_decay"]
        for is_muon in True, False:
            half = [(r.param.name, x) for x, r in routes.items() if (r.rule == MUON) == is_muon]
            halves.append(group | {"params": half, "use_muon": is_muon, "weight_decay": decay})
    return halves


def _wrapped(muon: Muon, config: OptimizerConfig, is_plain: bool) -> Any:
    """The layer-wise optimizer makes the float32 copies itself, once it has dealt them out."""
    if is_plain or not (config.fp16 or config.bf16):
        return FP32Optimizer(muon, config, _no_op)
    scaler = ConstantGradScaler(config.loss_scale) if config.loss_scale else None
    if config.fp16 and scaler is None:
        scales = config.initial_loss_scale, config.min_loss_scale, 2.0, 0.5
        scaler = DynamicGradScaler(*scales, config.loss_scale_window, config.hysteresis)
    return Float16OptimizerWithFloat16Params(muon, config, scaler, _no_op)


def _no_op(*_: Any) -> None:
    """Stands for Megatron's `init_state_fn`. The state is there whenever it is asked for."""


def _check(config: OptimizerConfig, layer_wise: bool, options: dict[str, Any]) -> None:
    for name in (
        "use_distributed_optimizer",
        "use_precision_aware_optimizer",
        "optimizer_cpu_offload",
    ):
        if getattr(config, name):
            raise ValueError(
                f"Megatron's {name} works only with Adam. Turn it off. layer_wise=True divides the "
                "state among the data-parallel ranks, and offload_state=True moves it to the host."
            )
    if layer_wise and config.fp16:
        raise ValueError("Megatron's layer-wise optimizer has no loss scaling. Use bf16.")
    if layer_wise and options.get("qk_clip"):
        raise ValueError(
            "layer_wise=True gives the projections of one layer to different ranks, which qk_clip "
            "cannot follow. Leave one of them out, or use Megatron's own qk_clip."
        )
    if "lr" in options:
        raise ValueError("Megatron's scheduler would replace lr. Set config.lr, and adam_lr here.")
