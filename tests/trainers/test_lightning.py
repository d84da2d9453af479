"""Lightning and accelerate, which wrap the model themselves, and hand over bare parameters."""

import os
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from muon_torch import Muon
from tests.torch_twin.ranks import run_on_ranks
from tests.trainers import flat_trial, support
from tests.trainers.support import MATRICES, OPTIONS, RATE, STEPS, Net, batch, counting

pytestmark = pytest.mark.trainers

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"enable_checkpointing": False, "logger": False, "use_distributed_sampler": False}


def lightning_module(configure=None):
    import lightning
    from lightning.pytorch.cli import OptimizerCallable

    class Module(lightning.LightningModule):
        def __init__(self, optimizer: OptimizerCallable = Muon):
            super().__init__()
            self.net, self.optimizer = Net(), optimizer

        def train_dataloader(self):
            return torch.utils.data.DataLoader([0])

        def training_step(self, _):
            return self.net(batch(self.global_step, self.global_rank, self.trainer.world_size))

    if configure:
        Module.configure_optimizers = configure
    return Module


def on_our_ranks():
    """Has Lightning use the ranks that exist, and look for no cluster."""
    from lightning.pytorch.plugins.environments import LightningEnvironment

    plugins = [LightningEnvironment()]
    if not dist.is_initialized():
        return QUIET | {"plugins": plugins}
    return QUIET | {"plugins": plugins, "strategy": "ddp", "devices": dist.get_world_size()}


def _from_the_cli(configure, args, folder):
    from lightning.pytorch.cli import LightningCLI

    with counting() as counts:
        for steps, path in (2, None), (STEPS, folder / "run.ckpt"):
            cli = LightningCLI(
                lightning_module(configure),
                args=dict(args),
                trainer_defaults={"max_steps": steps, **on_our_ranks()},
                save_config_callback=None,
                run=False,
            )
            cli.trainer.fit(cli.model, ckpt_path=path, weights_only=False)
            cli.trainer.save_checkpoint(folder / "run.ckpt")
    return sum(counts), support.weights(cli.model.net)


def _with_accelerate(folder):
    from accelerate import Accelerator

    with counting() as counts:
        for steps in range(2), range(2, STEPS):
            accelerator, model = Accelerator(cpu=True), Net()
            wrapped, optimizer = accelerator.prepare(
                model, Muon(model, RATE, process_group=dist.group.WORLD, **OPTIONS)
            )
            if steps.start:
                accelerator.load_state(folder)
            for step in steps:
                optimizer.zero_grad()
                accelerator.backward(wrapped(batch(step, dist.get_rank(), dist.get_world_size())))
                optimizer.step()
            accelerator.wait_for_everyone()
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return sum(counts), support.weights(model)


def _on_the_wrapper(self):
    return Muon(self.trainer.model, RATE, **OPTIONS)


def _from_the_config(self):
    return self.optimizer(self.trainer.model)


CONFIG = {"class_path": "muon_torch.Muon", "init_args": {"lr": RATE, **OPTIONS}}
RUNS = {
    "Lightning": partial(_from_the_cli, _on_the_wrapper, {}),
    "LightningCLI": partial(_from_the_cli, _from_the_config, {"model": {"optimizer": CONFIG}}),
    "LightningCLI, untold": partial(_from_the_cli, None, {"optimizer": CONFIG}),
    "accelerate": _with_accelerate,
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        return run_on_ranks(flat_trial.run_each, 2, RUNS, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("run", RUNS)
def test_ddp_shares_the_work_if_told_and_resumes(ranks, run):
    results = flat_trial.results(ranks, run)
    assert sum(count for count, _ in results) == STEPS * MATRICES * (2 if "untold" in run else 1)
    for _, weights in results:
        support.assert_same(weights, support.by_the_oracle())


def test_the_rate_monitor_draws_a_curve_for_each_half(tmp_path):
    import lightning
    from lightning.pytorch import callbacks, loggers

    module = lightning_module(
        lambda self: Muon([{"params": self, "name": "all"}], 0.1, adam_lr=0.2)
    )
    monitor = callbacks.LearningRateMonitor()
    options = on_our_ranks() | {"logger": loggers.CSVLogger(tmp_path), "callbacks": [monitor]}
    lightning.Trainer(max_steps=1, **options).fit(module())
    assert monitor.lrs == {"lr-Muon/all/muon": [0.1], "lr-Muon/all/adamw": [0.2]}


def test_a_backbone_joins_later_follows_its_own_rate_and_resumes(tmp_path):
    import lightning
    from lightning.pytorch import callbacks

    def configure(self):
        return Muon([p for p in self.parameters() if p.requires_grad], RATE, **OPTIONS)

    def fit(steps, path=None):
        module = lightning_module(configure)()
        module.backbone = torch.nn.ModuleList([module.net.embed, module.net.up])
        if path:  # Lightning leaves the backbone frozen when it resumes, with any optimizer.
            module.on_train_start = module.backbone.requires_grad_
        finetuning = callbacks.BackboneFinetuning(1, lambda _: 2.0, backbone_initial_lr=0.002)
        trainer = lightning.Trainer(max_epochs=steps, callbacks=[finetuning], **on_our_ranks())
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(module, ckpt_path=path, weights_only=False)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return support.weights(module.net)

    model = Net()
    named = dict(model.named_parameters())
    backbone = {name: named.pop(name) for name in ("embed.weight", "up.weight", "up.bias")}
    rules = {"out.weight": "adamw"}
    optimizers = [
        Muon(x, RATE, rules=rules, strict_rules=False, **OPTIONS) for x in (named, backbone)
    ]
    for step, rate in enumerate([None, 0.002, 0.004, 0.008]):
        model.zero_grad()
        model(batch(step)).backward()
        for group in optimizers[1].param_groups:
            group["lr"] = rate
        for optimizer in optimizers[: 1 + bool(rate)]:
            optimizer.step()

    support.assert_same(fit(4), support.weights(model))
    fit(3)
    support.assert_same(fit(4, tmp_path / "run.ckpt"), support.weights(model))
