"""QK-Clip for stock Hugging Face models, as a `Trainer` callback."""

import contextlib
import functools
import glob
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from muon_core.routing.names import child
from muon_torch import Attention, QKClip
from muon_torch.describe.attention import (
    attention_layers,
    has_qk_norm,
    named_modules,
    read_projections,
)
from muon_torch.hf.logits import LogitRecorder
from muon_torch.hf.trainer import add_to_log, unwrap
from muon_torch.placement.stand_ins import unflattened


class QKClipCallback(TrainerCallback):
    """Measures each head's largest attention logit, and has Muon clip the heads that exceed.

    The training logs gain `qk_clip/max_logit`, the largest logit since the previous log, and
    `qk_clip/clipped_heads`, the number of query heads that passed the threshold in that time.

    Args:
        threshold: The largest logit that a head may reach.
        layers: Globs over attention module names, each with its `Attention`. By default the
            layers are read from the model.

    Attributes:
        max_logits: For each clipped layer, its heads' maxima in the latest step, over all
            micro-batches and ranks, before clipping.
    """

    def __init__(
        self, threshold: float = 100.0, layers: Mapping[str, Attention] | None = None
    ) -> None:
        QKClip(layers or {}, threshold)  # Bad values fail here, not once the model has loaded.
        self.threshold = threshold
        self.layers = layers
        self.max_logits: dict[str, Tensor] = {}
        self._unlogged: Tensor | None = None
        self._recorder: LogitRecorder | None = None
        self._is_measured = False
        self._cleanup = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Starts to watch the attention layers, and describes them to the optimizer."""
        self._detach()  # An interrupted run never reached `on_train_end`.
        model, muon = kwargs["model"], unwrap(kwargs["optimizer"], self)
        if muon.qk_clip is not None:
            raise ValueError(
                "QKClipCallback sets the optimizer's qk_clip, but it already has one. Drop that "
                "option, and give the threshold and any layers to the callback."
            )
        whole = unflattened(model)
        layers = _read_layers(whole) if self.layers is None else _match(whole, self.layers)
        if not layers:
            return
        muon.qk_clip = QKClip({glob.escape(n): a for n, a in layers.items()}, self.threshold)
        self._cleanup.callback(setattr, muon, "qk_clip", None)
        hook = functools.partial(self._pass_maxima, args)
        self._cleanup.enter_context(muon.register_step_pre_hook(hook))
        modules = named_modules(model)
        self._recorder = LogitRecorder({n: (modules[n], a.heads) for n, a in layers.items()})
        self._cleanup.callback(self._recorder.close)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Forgets every pass before this step's micro-batches."""
        if self._recorder is not None:
            self._recorder.clear()
        self._is_measured = False

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        """Takes the maxima over the micro-batches and ranks, once in each step."""
        if self._recorder is None or self._is_measured:
            return
        self._is_measured = True
        local = self._recorder.maxima(args.device)
        peaks = torch.cat(list(local.values()))
        peaks[peaks.isnan()] = torch.inf  # Back ends disagree on the maximum with a NaN.
        if args.world_size > 1:
            dist.all_reduce(peaks, dist.ReduceOp.MAX)
        sizes = [len(maxima) for maxima in local.values()]
        self.max_logits = dict(zip(local, peaks.split(sizes), strict=True))
        finite = peaks.nan_to_num(posinf=-torch.inf, neginf=-torch.inf)
        self._unlogged = finite if self._unlogged is None else self._unlogged.maximum(finite)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Adds the maxima to a training log."""
        if self._unlogged is None or "loss" not in kwargs["logs"]:
            return
        entries = {
            "qk_clip/max_logit": self._unlogged.max().item(),
            "qk_clip/clipped_heads": int((self._unlogged > self.threshold).sum()),
        }
        add_to_log(entries, kwargs["logs"], state)
        self._unlogged = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Leaves the model and the optimizer as they were."""
        self._detach()

    def _detach(self) -> None:
        self._cleanup.close()
        self._recorder = self._unlogged = None

    def _pass_maxima(self, settings: TrainingArguments, _: Any, args: Any, kwargs: Any) -> Any:
        self.on_pre_optimizer_step(settings)  # DeepSpeed steps before Trainer calls that.
        return args, {**kwargs, "max_logits": self.max_logits}


def _read_layers(model: nn.Module) -> dict[str, Attention]:
    """Describes every attention layer that trains and that clipping can affect."""
    layers, normed = {}, []
    for name, layer in attention_layers(model).items():
        if not any(parameter.requires_grad for parameter in layer.parameters()):
            continue
        if has_qk_norm(layer):
            normed.append(name)
            continue
        layout = read_projections(layer)
        if layout is None or layout.clip is None:
            raise ValueError(
                f"QKClipCallback does not understand {type(layer).__name__} ({name}) in "
                f"{type(model).__name__}. Describe the layers to clip with "
                "QKClipCallback(layers={glob: Attention(...)})."
            )
        _check_trainable(name, layer, layout.clip)
        layers[name] = layout.clip
    if normed:
        warnings.warn(
            f"QK-Clip does nothing in {len(normed)} attention layers of {type(model).__name__}, "
            f"such as {normed[0]}: a norm follows q and k and undoes any rescaling. They are "
            "neither measured nor clipped.",
            stacklevel=2,
        )
    elif not layers:
        raise ValueError(
            f"QKClipCallback found no trainable attention layer in {type(model).__name__}. Remove "
            "the callback, or describe the layers with layers={glob: Attention(...)}."
        )
    return layers


def _match(model: nn.Module, patterns: Mapping[str, Attention]) -> dict[str, Attention]:
    """Resolves the user's globs to module names. The first match wins."""
    modules = named_modules(model)
    layers: dict[str, Attention] = {}
    for pattern, attention in patterns.items():
        projection = attention.qkv or attention.query or ""
        names = [n for n in modules if fnmatchcase(n, pattern) and child(n, projection) in modules]
        if not names:
            raise ValueError(
                f"layers: {pattern!r} matches no module of {type(model).__name__}. Its attention "
                f"layers have names such as {list(attention_layers(model))[:2]}."
            )
        for name in names:
            _check_trainable(name, modules[name], layers.setdefault(name, attention))
    return layers


def _check_trainable(name: str, layer: nn.Module, attention: Attention) -> None:
    """Refuses frozen projections, whose rescaling an adapter's checkpoint would lose."""
    projections = tuple(f"{p}." for p in (attention.query, attention.key, attention.qkv) if p)
    for suffix, parameter in layer.named_parameters():
        if suffix.startswith(projections) and not parameter.requires_grad:
            raise ValueError(
                f"QK-Clip rescales {name}.{suffix}, which is frozen. Train the query and key "
                "projections in full (not through LoRA), or remove QKClipCallback."
            )
