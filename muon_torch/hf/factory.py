"""Builds Muon inside a `Trainer`, from the trainer's own arguments."""

import glob
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

from muon_torch import Muon
from muon_torch.groups.deepspeed import one_rate_key
from muon_torch.hf.routing import with_splits
from muon_torch.placement import stand_ins
from muon_torch.private import IGNORED_BY_DDP, clean_name, is_local_expert


def optimizer(
    args: TrainingArguments, *, per_head: bool = False, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Returns the `optimizer_cls_and_kwargs` that make a `Trainer` train with Muon.

    ```py
    Trainer(model, args, optimizer_cls_and_kwargs=muon_torch.hf.optimizer(args))
    ```

    Args:
        args: The trainer's arguments. They give the learning rate, the weight decay and the Adam
            settings, and are read when training starts.
        per_head: Orthogonalize each head of the query, key and value projections on its own.
        **options: Keywords of `muon_torch.Muon`, which override `args`. Any `rules` take
            precedence over those of `muon_torch.hf.rules`.

    Raises:
        ValueError: If `args` are not `TrainingArguments`, or their DeepSpeed configuration would
            replace the optimizer or its rates.
    """
    if not isinstance(args, TrainingArguments):
        raise ValueError(
            f"args must be TrainingArguments, got {type(args).__name__}. Pass the object that "
            "you give to Trainer; Trainer supplies the model."
        )
    _check_deepspeed(_deepspeed_config(args), options)
    return MuonFactory, {"args": args, "per_head": per_head, **options}


class MuonFactory:
    """What `Trainer` calls a factory: unlike an optimizer class, it is handed the model."""

    def __call__(
        self, model: nn.Module, args: TrainingArguments, per_head: bool, **options: Any
    ) -> Muon:
        """Returns the optimizer of `model`, which only FSDP1 and ZeRO-3 have sharded by now."""
        is_cut = (getattr(model, "tp_size", None) or 1) > 1
        if is_cut and not any(isinstance(x, DTensor) for x in model.parameters()):
            raise ValueError(
                "This version of Transformers keeps tensor-parallel shards as plain tensors, so "
                "Muon cannot reach whole matrices. Upgrade Transformers, or use FSDP2."
            )
        options["rules"] = with_splits(model, options.get("rules"), per_head)
        defaults: dict[str, Any] = {
            "lr": args.learning_rate,
            "weight_decay": args.weight_decay,
            "adam_weight_decay": options.get("weight_decay", args.weight_decay),
            "adam_b1": args.adam_beta1,
            "adam_b2": args.adam_beta2,
            "adam_eps": args.adam_epsilon,
            "no_decay": _undecayed(stand_ins.unflattened(model)),
            "process_group": _replica_group(model, args),
        }
        return Muon(model, **defaults | options, per_head=per_head)


def _deepspeed_config(args: TrainingArguments) -> dict[str, Any]:
    """Returns the configuration from `args.deepspeed` or from Accelerate's launcher, if any."""
    return getattr(args.deepspeed_plugin, "deepspeed_config", {})


def _check_deepspeed(config: dict[str, Any], options: dict[str, Any]) -> None:
    if "optimizer" in config:
        raise ValueError(
            'The DeepSpeed configuration has an "optimizer" section, so Trainer would build that '
            "optimizer and never Muon. Remove the section."
        )
    own = [keyword for keyword in ("lr", "adam_lr") if options.get(keyword) is not None]
    if own and (key := one_rate_key(config.get("scheduler"))):
        raise ValueError(
            f'The "scheduler" section of the DeepSpeed configuration would replace {own[0]} by its '
            f'"{key}". Remove the section: Trainer\'s own scheduler scales each rate.'
        )


def _undecayed(model: nn.Module) -> list[str]:
    """Returns the names of the parameters that `Trainer` exempts from weight decay."""
    # A factory is not given the trainer, and this method makes no use of one.
    decayed = set(Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
    return [
        glob.escape(clean_name(name))
        for name, parameter in model.named_parameters()
        if name not in decayed
    ]


def _replica_group(model: nn.Module, args: TrainingArguments) -> dist.ProcessGroup | None:
    """Returns the ranks over which DDP or DeepSpeed's stage 0 will replicate all of `model`."""
    if config := _deepspeed_config(args):
        is_zero = config.get("zero_optimization", {}).get("stage")
        replicates = not (is_zero or config.keys() & {"tensor_parallel", "expert_parallel"})
    else:
        state = args.distributed_state
        replicates = state is not None and state.distributed_type.value.startswith("MULTI_")
    has_own = getattr(model, IGNORED_BY_DDP, None) or any(
        isinstance(x, DTensor) or is_local_expert(vars(x)) for x in model.parameters()
    )
    return dist.group.WORLD if replicates and not has_own else None
