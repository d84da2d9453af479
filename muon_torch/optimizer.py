"""The optimizer class: torch's conventions around the engine."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from muon_core.coefficients import Coefficients
from muon_core.errors import bad_value, explains_unknown_options, state_misfit
from muon_core.options import DEFAULTS, OPTION_NAMES, Options, check_count, check_number
from muon_core.qk_clip import MaxLogits, QKClip, find_layers
from muon_core.routing import FROZEN, NO_MATRIX, Route, Router, Rules, finds_no_matrix
from muon_torch import binding, groups, routing, state
from muon_torch.engine import Engine, Request, Step, fill_state
from muon_torch.entry import Settings
from muon_torch.groups import Group


class Muon(torch.optim.Optimizer):
    """Muon for the hidden matrices of a model, and AdamW for its other parameters.

    Muon (Jordan et al. 2024) replaces the singular values of each matrix's momentum by values
    near 1, and steps along the result:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G  if nesterov else M
        W = W - lr * (scale * orthogonalize(U) + weight_decay * W)

    Under DDP, FSDP2, tensor or expert parallelism each matrix is orthogonalized once, on one rank,
    and the update is the same as on one device. docs/options.md describes each keyword in full.

    Args:
        params: A module, named parameters, bare matrices, or parameter groups, which may have
            `use_muon` and options of their own. A group that holds both kinds is split in two.
        lr: A number or a tensor.
        momentum: The decay of the momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The decoupled weight decay of the matrices.
        scaling: "match_rms_adamw", "original", "spectral" or "none".
        ns_coefficients: "original", "polar_express", "you", "deepseek_v4", one (a, b, c), or a list
            of them.
        ns_steps: The number of Newton-Schulz steps; None is the coefficients' own.
        eps: The least norm that a matrix is divided by.
        ns_dtype: The type of the products; None is float32 on CPU, float16 on GPU and bfloat16 on
            TPU, or float64 for float64 parameters.
        ns_method: "auto", "standard" or "gram".
        momentum_dtype: The type of the momentum; None is float32, or float64 for float64.
        adam_lr: AdamW's rate; None is `lr`.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: AdamW's epsilon.
        adam_weight_decay: AdamW's weight decay.
        no_decay: Globs over names that are exempt from decay; None is biases and norm gains.
        rules: Globs over names, each with "muon", "adamw", "frozen" or a `Matrix`.
        strict_rules: Whether a glob that matches nothing is an error.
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
        process_group: The ranks on which plain tensors are replicas; None is a DDP module's group.
        bucket_bytes: How much a rank receives at most in one exchange, or else one matrix.
        ns_kernel: "triton" for the symmetric-product kernel; None is torch's own products.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        >>> optimizer = Muon(model, lr=3e-4, weight_decay=0.1)
        >>> model(torch.ones(2, 4)).sum().backward()
        >>> optimizer.step()
    """

    # What a copy needs beside the attributes that torch keeps.
    _KEPT = ("qk_clip", "_router", "_routes", "_frozen", "_engine", "_bucket_bytes", "_kernel")

    # Groups whose rate is a copy of the user's tensor: (group, that tensor, its version then).
    _copied_rates: tuple[tuple[int, torch.Tensor, int], ...] = ()

    @explains_unknown_options
    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        *,
        momentum: float = DEFAULTS.momentum,
        nesterov: bool = DEFAULTS.nesterov,
        weight_decay: float = DEFAULTS.weight_decay,
        scaling: str = DEFAULTS.scaling,
        ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
        ns_steps: int | None = DEFAULTS.ns_steps,
        eps: float = DEFAULTS.eps,
        ns_dtype: Any = DEFAULTS.ns_dtype,
        ns_method: str = DEFAULTS.ns_method,
        momentum_dtype: Any = DEFAULTS.momentum_dtype,
        adam_lr: float | torch.Tensor | None = None,
        adam_b1: float = DEFAULTS.adam_b1,
        adam_b2: float = DEFAULTS.adam_b2,
        adam_eps: float = DEFAULTS.adam_eps,
        adam_weight_decay: float = DEFAULTS.adam_weight_decay,
        no_decay: Iterable[str] | None = None,
        rules: Rules | None = None,
        strict_rules: bool = True,
        preconditioning: str = DEFAULTS.preconditioning,
        normuon: bool = DEFAULTS.normuon,
        normuon_b2: float = DEFAULTS.normuon_b2,
        normuon_eps: float = DEFAULTS.normuon_eps,
        cautious_weight_decay: bool = DEFAULTS.cautious_weight_decay,
        qk_clip: QKClip | None = None,
        master_weights: bool = DEFAULTS.master_weights,
        skip_nonfinite: bool = DEFAULTS.skip_nonfinite,
        reproducible: bool = DEFAULTS.reproducible,
        share_replicas: bool = DEFAULTS.share_replicas,
        process_group: Any = None,
        bucket_bytes: int = 2**27,
        ns_kernel: str | None = None,
    ) -> None:
        arguments = locals()
        defaults = groups.plain(
            {name: arguments[name] for name in ("lr", "adam_lr", *OPTION_NAMES)}
        )
        groups.options(defaults).iteration(ns_kernel)
        groups.options(defaults).check_reproducible("qk_clip", qk_clip, None)
        self.qk_clip = qk_clip
        self._kernel, self._bucket_bytes = ns_kernel, check_count("bucket_bytes", bucket_bytes)
        self._engine = Engine(*_replicas(params, process_group))
        self._router = Router.of(rules, no_decay, strict_rules)
        self._routes: list[list[Route]] = []
        self._frozen: dict[torch.Tensor, Route] = {}

        routed = groups.route(groups.as_groups(params), self._router)
        routes = [route for group in routed for route in group.routes.values()]
        self._router.check_globs(groups.spellings(route.param for route in routes))
        if qk_clip is not None:
            find_layers(qk_clip, routes, strict_rules)
        if finds_no_matrix(routes):
            warnings.warn(NO_MATRIX, stacklevel=3)
        super().__init__([{"routed": group} for group in routed], defaults)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        return self.param_groups[0].get("skipped_steps", 0)

    def add_param_group(self, param_group: Group) -> None:
        """Routes more parameters, and adds a group for each rule that they need."""
        if isinstance(param_group, dict) and "routed" in param_group:
            routed = param_group["routed"]
        else:
            known = sum(map(len, self._routes)) + len(self._frozen)
            (routed,) = groups.route([param_group], self._router, known)
        held = {param for group in self.param_groups for param in group["params"]}
        for param, route in routed.routes.items():
            if param in held or not (param.is_leaf or param.retains_grad):
                raise ValueError(
                    f"{route.param.name!r} is in another parameter group already, or is no leaf "
                    "tensor. Give each of the model's own parameters once."
                )
        halves = groups.split(routed, self.defaults, self._router.no_decay is not None)
        rate = halves[0][0]["lr"]
        is_shared = torch.is_tensor(rate) and len(halves) == 2 and halves[1][0]["lr"] is rate
        for group, routes in halves:
            if is_shared:  # Schedulers write in place, and would move one tensor twice.
                group["lr"] = rate.clone()
                self._copied_rates += ((len(self.param_groups), rate, rate._version),)
            self.param_groups.append(group)
            self._routes.append(routes)
        self._frozen |= {param: r for param, r in routed.routes.items() if r.rule == FROZEN}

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
        with torch.no_grad():
            step = self._prepare(max_logits)
            if step is not None:
                (step.run if step.compilable else torch.compiler.disable(step.run))()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, those of frozen parameters too."""
        super().zero_grad(set_to_none)
        for param in self._frozen:
            param.grad = None

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, whole or sharded, after checking that all of it fits."""
        loaded: dict[torch.Tensor, state.State] = {}

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            # Torch would round float32 state to the type of a half-precision parameter.
            loaded.update(self._placed_state(saved))
            merged = [
                ours | theirs | {key: ours[key] for key in ours.keys() & {"param_names"}}
                for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True)
            ]
            return {"state": {}, "param_groups": merged}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._KEPT}

    def _options(self, group: Group) -> Options:
        """Reads a group's options. The drop-ins spell them differently."""
        groups.check_unused_keys(group, self.defaults)
        return groups.options(group)

    def _settings(self) -> list[Settings]:
        for param, route in self._frozen.items():
            if param.grad is not None and route.reason == "not trainable":
                raise ValueError(
                    f"{route.param.name!r} was not trainable when the optimizer was built, and its "
                    "matrices are not known. Give it a rule, and build the optimizer again."
                )
        settings = []
        for index, group in enumerate(self.param_groups):
            options = self._options(group)
            options.check_reproducible("qk_clip", self.qk_clip, None)
            rate = check_number("lr", group["lr"])
            settings.append(Settings(index, rate, options, options.iteration(self._kernel)))
        return settings

    @torch.compiler.disable
    def _prepare(self, max_logits: MaxLogits | None) -> Step | None:
        for index, rate, version in self._copied_rates:
            if rate._version != version:
                self.param_groups[index]["lr"] = rate.clone()
        self._copied_rates = tuple((i, rate, rate._version) for i, rate, _ in self._copied_rates)
        request = Request(
            self.param_groups,
            self._routes,
            self.state,
            self._settings,
            self.qk_clip,
            self._router.strict,
            self._bucket_bytes,
        )
        if not self.state and _is_checkpoint_probe():
            fill_state(request, binding.members(self.param_groups, self._routes), self._settings())
            return None
        step = self._engine.prepare(request, max_logits)
        if any(group.get("skip_nonfinite") for group in self.param_groups) and step.has_nonfinite():
            for group in self.param_groups:
                group["skipped_steps"] = group.get("skipped_steps", 0) + 1
            return None
        return step

    def _placed_state(self, saved: dict[str, Any]) -> dict[torch.Tensor, state.State]:
        """Returns each parameter's saved state, ready to use, or raises if any does not fit."""
        theirs = saved["param_groups"]
        if len(theirs) != len(self.param_groups):
            raise state_misfit([f"it has {len(theirs)} groups, not {len(self.param_groups)}"])
        pairs = list(zip(theirs, self.param_groups, strict=True))
        if problems := [p for i, pair in enumerate(pairs) for p in state.group_problems(*pair, i)]:
            raise state_misfit(problems)
        options = [self._options(ours | group) for group, ours in pairs]
        keys = [key for group in theirs for key in group["params"]]
        members = binding.members(self.param_groups, self._routes)
        found = [
            (saved["state"][k], m)
            for k, m in zip(keys, members, strict=True)
            if saved["state"].get(k)
        ]
        if problems := [p for s, m in found for p in state.problems(s, m.route, options[m.group])]:
            raise state_misfit(problems)
        return {m.param: state.placed(s, m.param, m.route, options[m.group]) for s, m in found}


def _replicas(params: Any, process_group: Any) -> tuple[Any, frozenset[str]]:
    """Returns the group in which plain tensors are replicas, and the names of any that are not."""
    if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
        raise bad_value("process_group", process_group, "a process group that has this rank")
    module = getattr(params, "_orig_mod", params)
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return process_group, frozenset()
    ignored = frozenset(map(routing.clean_name, module.parameters_to_ignore))
    return process_group or module.process_group, ignored


def _is_checkpoint_probe() -> bool:
    """Says whether `torch.distributed.checkpoint` is stepping only to make the state appear.

    Counting that step would shift AdamW's bias correction. Its zero rate and gradients could also
    be one rank's share of a real warm-up step, so only the caller tells the two apart.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None
