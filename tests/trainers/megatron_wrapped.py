"""A run inside Megatron's optimizer wrappers, through a checkpoint."""

import copy

import torch

from muon_parity.oracle import relative_error
from muon_torch import Attention, Muon, QKClip
from tests.trainers import megatron_trial as trial
from tests.trainers.megatron_trial import DECAY, RATE, Whole, gpt, in_ddp, parallel

CLIP, ADAM_RATE, TABLE_RATE = 3.0, 0.04, 0.07


def qk_clip(config):
    heads = config.num_attention_heads, config.num_query_groups
    attention = Attention(*heads, qkv="linear_qkv", interleaved=True)
    return QKClip({"*.self_attention": attention}, trial.THRESHOLD)


class Wrapped:
    """A run inside Megatron's optimizer, under its scheduler."""

    def __init__(self, sizes, model=(), precision=None, by_hand=False, config=(), **options):
        from megatron.core.optimizer import OptimizerConfig
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

        import muon_torch.megatron

        dtype = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        self.chunks = gpt(sizes, dtype, **dict(model))
        self.whole, self.options = Whole(self.chunks), options
        config = dict(config) | ({precision: True} if precision else {})
        config |= {"lr": RATE, "min_lr": 0.0, "weight_decay": DECAY, "clip_grad": CLIP}
        self.config = OptimizerConfig(**config, adam_beta2=0.9, initial_loss_scale=8.0)
        if options.get("qk_clip"):
            maxima = lambda: self.whole.max_logits(self.scheduler.num_steps, own=True)  # noqa: E731
            options = options | {"qk_clip": qk_clip(self.whole.config), "max_logits": maxima}
        build = wrapped_by_hand if by_hand else muon_torch.megatron.optimizer
        self.optimizer = build(self.config, in_ddp(self.chunks), **options)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, RATE, 0.0, 0, 8, "linear", DECAY, DECAY, 8, "constant"
        )

    def oracle(self):
        options = {k: v for k, v in self.options.items() if k != "layer_wise"}
        adam_rate = options.pop("adam_lr", RATE)
        if self.config.decoupled_lr:
            tables = "*word_embeddings*", "output_layer*"
            options["lr_scale"] = dict.fromkeys(tables, self.config.decoupled_lr / adam_rate)
        return self.whole.oracle(
            learning_rate=lambda step: RATE * (1 - step / 8),
            adam_learning_rate=lambda step: adam_rate * (1 - step / 8),
            **{"adam_b2": 0.9, "adam_weight_decay": DECAY} | options,
        )

    def step(self, oracle):
        self.optimizer.zero_grad()
        grads = self.whole.gradients(oracle.count, self.optimizer.get_loss_scale().item())
        has_stepped, norm, _ = self.optimizer.step()
        assert has_stepped and relative_error(norm, trial.norm(grads)) < 1e-6
        self.scheduler.step(1)
        maxima = self.whole.max_logits(oracle.count) if "qk_clip" in self.options else ()
        oracle.step({name: x * CLIP / trial.norm(grads) for name, x in grads.items()}, maxima)

    def sharded(self, **keywords):
        models = {f"model{i}": x.sharded_state_dict() for i, x in enumerate(self.chunks)}
        return models | {"optimizer": self.optimizer.sharded_state_dict(models, **keywords)}


def wrapped_by_hand(config, chunks, **options):
    from megatron.core.optimizer import Float16OptimizerWithFloat16Params, _get_param_groups

    groups, copies = _get_param_groups(chunks, config, None), chunks[0].dp_cp_group
    muon = Muon(groups, config.lr, adam_b2=config.adam_beta2, process_group=copies, **options)
    return Float16OptimizerWithFloat16Params(muon, config, None, lambda *_: None)


def is_wrapped(folder, layout, later=None, **case):
    """Resumes on the `later` layout from a distributed checkpoint, or else from a `state_dict`."""
    with parallel(**layout) as sizes:
        from megatron.core import dist_checkpointing

        run = Wrapped(sizes, **case)
        oracle = run.oracle()
        run.step(oracle)
        with run.whole.counting(**run.options):
            run.step(oracle)
        run.whole.assert_is(oracle)
        if later:
            folder.mkdir(exist_ok=True)
            dist_checkpointing.save(run.sharded(), str(folder))
        else:
            saved = {f"model{i}": x.state_dict() for i, x in enumerate(run.chunks)}
            saved = copy.deepcopy(saved | {"optimizer": run.optimizer.state_dict()})
    with parallel(**later or layout) as sizes:
        run = Wrapped(sizes, **case)
        if later:
            saved = dist_checkpointing.load(run.sharded(is_loading=True), str(folder))
        for i, chunk in enumerate(run.chunks):
            chunk.load_state_dict(saved[f"model{i}"])
        run.optimizer.load_state_dict(saved["optimizer"])
        run.scheduler.step(2)
        run.step(oracle)
        run.step(oracle)
        run.whole.assert_is(oracle)
