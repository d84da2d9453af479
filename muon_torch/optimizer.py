"""The optimizer class: torch's conventions around the engine."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from muon_core.arithmetic.diagnostics import NOT_MEASURED
from muon_core.coefficients import Coefficients
from muon_core.errors import explains_unknown_options
from muon_core.options import (
    DEFAULTS,
    OPTION_NAMES,
    Iteration,
    Options,
    Scheduled,
    check_count,
    check_flag,
    check_number,
)
from muon_core.qk_clip import MaxLogits, QKClip, find_layers
from muon_core.routing import Route, Router, Rules, warning_for
from muon_core.routing.router import NO_MATRIX
from muon_core.scalings import Scaling
from muon_torch import callers, devices
from muon_torch.checkpoint import migrations, pickling, record
from muon_torch.checkpoint.optimizer import StoredOptimizer
from muon_torch.engine import Call, Engine, capture
from muon_torch.groups import options, routing
from muon_torch.groups.clock import Clock
from muon_torch.groups.keys import HalfName
from muon_torch.groups.rates import SharedRate
from muon_torch.placement import stand_ins
from muon_torch.placement.ddp import Replicas
from muon_torch.placement.sources import held_by


class Muon(StoredOptimizer):
    """Muon for the hidden matrices of a model, and AdamW for its other parameters.

    Muon (Jordan et al. 2024) replaces the singular values of each matrix's momentum by values
    near 1, and steps along the result:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G  if nesterov else M
        W = W - lr * (scale * orthogonalize(U) + weight_decay * W)

    However the model is sharded or replicated, each matrix is orthogonalized once, on one rank, and
    the update is the same as on one device. docs/options.md describes each keyword in full.

    The momentum, both weight decays, and every other decay or epsilon may be a schedule: a function
    of the number of steps taken.

    Args:
        params: A module, named parameters, bare matrices, or parameter groups, which may have
            `use_muon` and options of their own. A group that holds both kinds is split in two.
        lr: A number or a tensor.
        momentum: The decay of the momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The decoupled weight decay of the matrices.
        scaling: "match_rms_adamw", "original", "spectral", "none", the RMS of the update, or a
            function of `fan_in` and `fan_out`.
        ns_coefficients: "original", "polar_express", "you", "deepseek_v4", one (a, b, c), or a list
            of them.
        ns_steps: The number of Newton-Schulz steps; None is the coefficients' own.
        eps: The least norm that a matrix is divided by.
        ns_dtype: The type of the products; None is float32 on CPU, float16 on GPU and bfloat16 on
            TPU, or float64 for float64 parameters.
        ns_method: "auto", "standard" or "gram".
        momentum_dtype: "bfloat16", "int8", or None for float32 or float64.
        adam_lr: AdamW's rate; None is `lr`.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: AdamW's epsilon.
        adam_weight_decay: AdamW's weight decay.
        no_decay: Globs over names that are exempt from decay; None is biases and norm gains.
        rules: Globs over names, each with "muon", "adamw", "frozen", "auto" or a `Matrix`; or a
            function of a name and a shape that returns one. `trace` reads them from a forward pass.
        strict_rules: Whether a glob that matches nothing is an error. False is for part of a model,
            whose last layer may then need a rule.
        preconditioning: "frobenius", "aol" or "schatten".
        normuon: Whether to even out the output neurons after the iteration.
        normuon_b2: The decay of NorMuon's mean square.
        normuon_eps: NorMuon's epsilon.
        cautious_weight_decay: Whether to decay only where that agrees with the update.
        qk_clip: Attention layers to clip; `step` then takes `max_logits`.
        master_weights: Whether to keep float32 copies of half-precision parameters.
        skip_nonfinite: Whether all ranks skip a step that has an infinite or NaN gradient.
        reproducible: Whether to make the matrices equal bit for bit across twins and meshes.
        share_replicas: Whether replicas divide the matrices among them.
        process_group: The ranks on which plain tensors are replicas, with equal gradients. None is
            the group of `params` if that is a DDP module; otherwise each rank works alone.
        bucket_bytes: How much a rank receives at most in one exchange, or else one matrix.
        ns_kernel: "plain", "triton", or "auto" for Triton wherever it passes a check. None is
            "auto".
        capturable: Whether to keep the rates on the device, so that a CUDA graph can replay the
            step under a scheduler.
        lr_scale: Globs over names, each with a factor for the learning rate, or an array that has
            one for each scanned layer.
        weight_decay_scale: The same for the weight decay.
        dion_fraction: The share of each matrix's rows or columns to orthogonalize in a step
            (Dion2, or Dion3 with `normuon`); None is plain Muon.
        hyperball: Whether each matrix keeps its first norm, in place of scaling and decay (MuonH).
        adam_dtype: The type of AdamW's moments: "bfloat16", or None for float32 or float64.
        wire_dtype: "int8" to exchange matrices at one byte an entry; None is the products' type.
        stochastic_rounding: Whether half-precision weights are rounded at random, so that small
            steps count on average. None is yes, unless they have master copies.
        offload_state: Whether the state lives in pinned host memory.
        diagnostics: Whether to measure each step, for `diagnostics`.
        adam_eps_root: What AdamW adds to its second moment under the root; None is 0.
        per_head: Whether each head of the query, key and value projections is a matrix of its own.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        >>> optimizer = Muon(model, lr=3e-4, weight_decay=0.1)
        >>> model(torch.ones(2, 4)).sum().backward()
        >>> optimizer.step()
    """

    # What a copy needs beside the attributes that torch keeps.
    _KEPT: tuple[str, ...] = (
        *("qk_clip", "_router", "_routes", "_frozen", "_bucket_bytes", "_kernel"),
        *("_capturable", "_ungrouped"),
    )

    @explains_unknown_options
    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        *,
        momentum: Scheduled = DEFAULTS.momentum,
        nesterov: bool = DEFAULTS.nesterov,
        weight_decay: Scheduled = DEFAULTS.weight_decay,
        scaling: Scaling = DEFAULTS.scaling,
        ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
        ns_steps: int | None = DEFAULTS.ns_steps,
        eps: Scheduled = DEFAULTS.eps,
        ns_dtype: Any = DEFAULTS.ns_dtype,
        ns_method: str = DEFAULTS.ns_method,
        momentum_dtype: Any = DEFAULTS.momentum_dtype,
        adam_lr: float | torch.Tensor | None = None,
        adam_b1: Scheduled = DEFAULTS.adam_b1,
        adam_b2: Scheduled = DEFAULTS.adam_b2,
        adam_eps: Scheduled = DEFAULTS.adam_eps,
        adam_weight_decay: Scheduled = DEFAULTS.adam_weight_decay,
        no_decay: Iterable[str] | None = None,
        rules: Rules | None = None,
        strict_rules: bool = True,
        preconditioning: str = DEFAULTS.preconditioning,
        normuon: bool = DEFAULTS.normuon,
        normuon_b2: Scheduled = DEFAULTS.normuon_b2,
        normuon_eps: Scheduled = DEFAULTS.normuon_eps,
        cautious_weight_decay: bool = DEFAULTS.cautious_weight_decay,
        qk_clip: QKClip | None = None,
        master_weights: bool = DEFAULTS.master_weights,
        skip_nonfinite: bool = DEFAULTS.skip_nonfinite,
        reproducible: bool = DEFAULTS.reproducible,
        share_replicas: bool = DEFAULTS.share_replicas,
        process_group: Any = None,
        bucket_bytes: int = 2**27,
        ns_kernel: str | None = None,
        capturable: bool = False,
        lr_scale: Mapping[str, Any] | None = None,
        weight_decay_scale: Mapping[str, Any] | None = None,
        dion_fraction: float | None = DEFAULTS.dion_fraction,
        hyperball: bool = DEFAULTS.hyperball,
        adam_dtype: Any = DEFAULTS.adam_dtype,
        wire_dtype: Any = DEFAULTS.wire_dtype,
        stochastic_rounding: bool | None = DEFAULTS.stochastic_rounding,
        offload_state: bool = DEFAULTS.offload_state,
        diagnostics: bool = DEFAULTS.diagnostics,
        adam_eps_root: Scheduled | None = DEFAULTS.adam_eps_root,
        per_head: bool = False,
    ) -> None:
        given = locals()
        defaults = options.plain({name: given[name] for name in ("lr", "adam_lr", *OPTION_NAMES)})
        options.options(defaults).variants(ns_kernel, qk_clip)  # Raises if they do not combine.
        check_flag("capturable", capturable)
        if capturable:
            capture.check(defaults)
        self._ungrouped = tuple((k, defaults.pop(k)) for k in options.UNGROUPED if k in defaults)
        self.qk_clip, self._capturable = qk_clip, capturable
        self._kernel, self._bucket_bytes = ns_kernel, check_count("bucket_bytes", bucket_bytes)
        self._engine = Engine(*Replicas.of(params, process_group))
        self._router = Router.of(
            rules, no_decay, strict_rules, lr_scale, weight_decay_scale, per_head=per_head
        )
        self._routes: list[list[Route]] = []
        self._frozen: dict[torch.Tensor, Route] = {}

        routing.check_dealt(callers.groups_being_dealt())
        groups = stand_ins.unflattened_groups(routing.as_groups(params))
        routed = routing.route(groups, self._router)
        routes = [route for group in routed for route in group.routes.values()]
        self._router.check_globs(routing.spellings(route.param for route in routes))
        if qk_clip is not None:
            find_layers(qk_clip, routes, strict_rules)
        # Steps inside the backward pass have an optimizer for each parameter, vectors too.
        if (warning := warning_for(routes)) and (len(routes) > 1 or warning != NO_MATRIX):
            warnings.warn(warning, stacklevel=3)
        routing.check_once(routed, held=())
        self._model = weakref.ref(params) if isinstance(params, nn.Module) else None
        super().__init__([{"routed": group} for group in routed], defaults)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        return self.param_groups[0].get("skipped_steps", 0)

    @property
    def backend(self) -> str:
        """What the latest step ran on: "plain", "triton", or "exact" for `reproducible=True`."""
        works = any(binding.triton_works for binding in self._engine.bindings.values())
        return self._options(self.param_groups[0]).backend(self._kernel, works).name

    def diagnostics(self) -> dict[str, dict[str, torch.Tensor]]:
        """Returns the figures of each Muon parameter's latest step, with `diagnostics=True`.

        They are `update_rms`, `weight_rms`, `momentum_norm` and `orthogonality_error`, as scalars
        on the device. Nothing waits until you convert one, and one rank may call this alone.
        """
        if "diagnostics" not in dict(self._ungrouped):
            raise ValueError(NOT_MEASURED)
        hooks: list[Any] = [x for binding in self._engine.bindings.values() for x in binding.hooks]
        found = (x.figures() for x in hooks if x.variant.name == "diagnostics")
        return {name: figures for some in found for name, figures in some.items()}

    @torch.compiler.disable
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, max_logits: MaxLogits | None = None
    ) -> Any:
        """Updates every parameter that has a gradient.

        Args:
            closure: Computes the loss and the gradients.
            max_logits: For `qk_clip`: each attention layer's largest logit for each head, or a list
                of such dicts, one for each micro-batch.

        Returns:
            What `closure` returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.inference_mode(False), torch.no_grad():  # Later steps write to what it makes.
            self._run({"max_logits": max_logits})
        return loss

    def _run(self, inputs: dict[str, Any]) -> None:
        self._catch_up()
        self._settle_state()
        if self._is_deepspeed_starting():
            # Its stage 0 steps only to make state, with float32 copies of what is trainable.
            self._routes = [[x for x in routes if x.param.trainable] for routes in self._routes]
            return
        groups, routes = self._stepping()
        held = held_by(groups)
        call = Call(
            *(groups, held, routes, self._sources, self.state, self._read_groups, self._iteration),
            *(self._kernel, Muon, self._capturable, self.qk_clip, self._router.strict),
            *(self._bucket_bytes, self._packs, inputs),
        )
        device = held[0].device if held else torch.device("cpu")
        with devices.made_current(device):
            capturing = devices.is_capturing(device)
            for rate in self._shared_rates:
                if not (capturing and rate.is_on_host):
                    rate.follow(self.param_groups)
            if self._capturable and not capturing:
                self._engine.rates.place(self.param_groups)
            step = self._engine.prepare(call, capturing)
        if step is not None:
            self._has_stepped = True
            step.run()
            if self._clock.counts:
                self._clock.advance(self._flat_key())

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain data. A process group cannot be stored, so a loaded copy works alone."""
        self._catch_up()
        names = enumerate(group.get("name") for group in self.param_groups)
        return super().__getstate__() | {
            "version": record.VERSION,
            "kept": pickling.to_plain({name: getattr(self, name) for name in self._KEPT}),
            "half_names": {i: name.rule for i, name in names if isinstance(name, HalfName)},
            "shared_rates": [*map(vars, self._shared_rates)],
            "steps": self._clock.taken,
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "version" in fields:
            kept = pickling.from_plain(fields["kept"]) | {"_engine": Engine()}
            kept["_shared_rates"] = tuple(map(SharedRate.of, fields["shared_rates"]))
            kept["_clock"] = Clock(fields.get("steps", 0))
            for index, rule in fields["half_names"].items():
                group = fields["param_groups"][index]
                group["name"] = HalfName(group["name"], rule)
            fields = kept | {name: fields[name] for name in ("defaults", "state", "param_groups")}
        elif "_engine" in fields:
            fields = migrations.pickled(fields)
        super().__setstate__(fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Muon":
        made = memo[id(self)] = type(self).__new__(type(self))
        made.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        made._engine = Engine(*self._engine.replicas)
        return made

    def _read_groups(self) -> tuple[list[Options], list[Any]]:
        """Returns each group's options, and each one's rate."""
        for param, route in self._frozen.items():
            if param.grad is not None and route.unreadable:
                raise ValueError(
                    f"{route.param.name!r} was not trainable when the optimizer was built, and its "
                    "matrices are not known. Give it a rule, and build the optimizer again."
                )
        groups = self.param_groups
        self._watch.check(held_by(groups), self._frozen)
        rates = [check_number("lr", options.scheduled(group["lr"])) for group in groups]
        return [self._options(group, self._steps_taken) for group in groups], rates

    def _iteration(self, chosen: Options, triton_works: bool) -> Iteration:
        """Returns a group's Newton-Schulz program. The drop-ins have their own."""
        return chosen.iteration(self._kernel, triton_works)
