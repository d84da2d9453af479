"""Muon inside Trainer on one device."""

import peft
import pytest
import torch
import transformers as tf

from muon_parity import oracle
from muon_torch import Matrix, hf
from tests.torch_twin.hf import tiny

pytestmark = pytest.mark.oldest


class Gradients(tf.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.steps.append({name: p.grad.clone() for name, p in model.named_parameters()})


def phi3_rules(model):
    rules = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "layers" not in name:
            rules[name] = oracle.Rule("adamw", decay=parameter.ndim > 1)
        elif "qkv" in name or "gate_up" in name:
            rules[name] = oracle.Rule(split=(32, 16, 16) if "qkv" in name else 2)
    return rules


def assert_follows(reference, model, start, gradients):
    for step in gradients.steps:
        reference.step(step)
    for name, weight in tiny.weights(model).items():
        expected = reference.params[name] - oracle.as_float64(start[name])
        assert oracle.relative_error(weight - start[name], expected) < 5e-4, name


@pytest.mark.parametrize("cls", [tf.Trainer, tf.Seq2SeqTrainer])
def test_follows_the_oracle_with_the_settings_of_args(tmp_path, cls):
    model, gradients = tiny.build("phi3"), Gradients()
    start = tiny.weights(model)
    args = tf.Seq2SeqTrainingArguments(
        tmp_path,
        use_cpu=True,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        weight_decay=0.5,
        adam_beta1=0.7,
        adam_beta2=0.8,
        adam_epsilon=1e-3,
    )
    trainer = cls(model, args, train_dataset=tiny.examples(24), callbacks=[gradients])
    trainer.optimizer_cls_and_kwargs = hf.optimizer(args)  # Seq2SeqTrainer has no such keyword.
    args.learning_rate = 0.03  # As a hyperparameter search sets it.
    trainer.train()
    reference = oracle.Oracle(
        start,
        phi3_rules(model),
        learning_rate=lambda step: 0.03 * (1 - step / 3),
        weight_decay=0.5,
        adam_weight_decay=0.5,
        adam_b1=0.7,
        adam_b2=0.8,
        adam_eps=1e-3,
    )
    assert_follows(reference, model, start, gradients)


def test_options_and_rules_of_the_user_win(tmp_path):
    model, gradients = tiny.build("phi3"), Gradients()
    start = tiny.weights(model)
    qkv, gate_up = (
        f"model.layers.0.{name}_proj.weight" for name in ("self_attn.qkv", "mlp.gate_up")
    )
    options = dict(momentum=0.5, adam_b2=0.9, weight_decay=0.2)
    rules = {"*.qkv_proj.*": "adamw", gate_up: Matrix(split=3)}
    args = tiny.arguments(tmp_path, max_steps=2, learning_rate=0.02)
    tiny.trainer(model, args, tiny.examples(8), gradients, rules=rules, **options).train()
    expected = phi3_rules(model) | {qkv: oracle.Rule("adamw"), gate_up: oracle.Rule(split=3)}
    reference = oracle.Oracle(start, expected, 0.02, adam_weight_decay=0.2, **options)
    assert_follows(reference, model, start, gradients)


@pytest.mark.parametrize("per_head", [False, True])
def test_rules_may_be_a_function(tmp_path, per_head):
    model, gradients = tiny.build("phi3"), Gradients()
    start, args = tiny.weights(model), tiny.arguments(tmp_path, learning_rate=0.02)

    def rules(name, _):
        return "adamw" if "down_proj" in name else None

    tiny.trainer(model, args, tiny.examples(4), gradients, rules=rules, per_head=per_head).train()
    expected = phi3_rules(model) | {"model.layers.0.mlp.down_proj.weight": oracle.Rule("adamw")}
    if per_head:
        expected["model.layers.0.self_attn.qkv_proj.weight"] = oracle.Rule(split=8)
    assert_follows(oracle.Oracle(start, expected, 0.02), model, start, gradients)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss", "bert", "t5", "vit", "resnet"])
def test_decays_exactly_what_trainer_would(tmp_path, architecture):
    args = tiny.arguments(tmp_path, learning_rate=0.5, weight_decay=0.5)
    ours, stock = (tiny.excite(tiny.build(architecture)) for _ in range(2))
    for model, trainer in (ours, tiny.trainer(ours, args, None)), (stock, tf.Trainer(stock, args)):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        trainer.create_optimizer().step()
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(stock))


def test_lora_trains_only_the_adapters(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["qkv_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny.build("phi3"), config)
    start = tiny.weights(model)
    args = tiny.arguments(tmp_path, max_steps=2, learning_rate=0.01)
    tiny.trainer(model, args, tiny.examples(8), per_head=True).train()
    moved = {name for name, w in tiny.weights(model).items() if not w.equal(start[name])}
    assert moved == {name for name in start if "lora_" in name}
    assert len(moved) == 2


def test_the_callback_logs_the_diagnostics_of_each_step(tmp_path):
    model, gradients = tiny.build("phi3"), Gradients()
    reference = oracle.Oracle(tiny.weights(model), phi3_rules(model), 0.02, diagnostics=True)
    args = tiny.arguments(tmp_path, max_steps=2, learning_rate=0.02)
    callbacks = gradients, hf.DiagnosticsCallback()
    trainer = tiny.trainer(model, args, tiny.examples(8), *callbacks, diagnostics=True)
    trainer.train()
    for grads, log in zip(gradients.steps, trainer.state.log_history[:2], strict=True):
        reference.step(grads)
        figures = reference.figures.items()
        expected = {f"muon/{key}/{name}": x for name, own in figures for key, x in own.items()}
        logged = {key: x for key, x in log.items() if key.startswith("muon/")}
        assert logged == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="diagnostics=True"):
        tiny.trainer(model, args, tiny.examples(8), *callbacks).train()


def test_bad_input(tmp_path):
    model, args = tiny.build("llama"), tiny.arguments(tmp_path)
    with pytest.raises(ValueError, match="args must be TrainingArguments, got LlamaForCausalLM"):
        hf.optimizer(model)
    with pytest.raises(TypeError, match="momentun"):
        tiny.trainer(model, args, None, momentun=0.9).create_optimizer()
    with pytest.raises(ValueError, match="wq"):
        tiny.trainer(model, args, None, rules={"*.wq.weight": "adamw"}).create_optimizer()
    with pytest.raises(ValueError, match="rules"):
        tiny.trainer(model, args, None, rules=["*.q_proj.weight"]).create_optimizer()
    trainer = tiny.trainer(model, args, None)
    model._tp_size = 2  # With plain tensors, as older releases of Transformers shard.
    with pytest.raises(ValueError, match="tensor-parallel shards as plain tensors"):
        trainer.create_optimizer()
