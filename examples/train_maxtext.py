"""Runs MaxText's trainer with our Muon. It takes the arguments of MaxText's own `train`.

    python examples/train_maxtext.py base.yml run_name=muon muon_weight_decay=0.1 ...

MaxText has no place to register an optimizer, so this replaces the function that builds one.
"""

from typing import Any

import optax
from absl import app
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train

import muon_jax


def get_optimizer(
    config: Any, schedule: optax.Schedule, model: Any = None, mesh: Any = None
) -> optax.GradientTransformation:
    """Builds Muon from MaxText's config, inside the wrappers that MaxText gives any optimizer."""
    tx = muon_jax.muon(
        schedule,
        momentum=config.muon_beta,
        weight_decay=config.muon_weight_decay,
        adam_b1=config.adam_b1,
        adam_b2=config.adam_b2,
        adam_eps=config.adam_eps,
        adam_weight_decay=config.adam_weight_decay,
    )
    if config.shard_optimizer_over_data:
        tx = with_mu(tx)
    tx = optimizers.apply_trainable_parameters_mask(tx, config)
    if config.skip_step_on_spikes:
        limits = config.skip_step_interval, config.skip_step_scaling_factor
        tx = optimizers.skip_step_on_spikes(tx, *limits)
    return tx


def with_mu(tx: Any) -> Any:
    """Keeps both halves' first moments under "mu", where MaxText's ZeRO-1 looks for shardings."""

    def renamed(state: muon_jax.MuonState) -> dict[str, Any]:
        rest = state._replace(momentum=None, adam_mu=None)
        return {"muon": {"mu": state.momentum}, "adamw": {"mu": state.adam_mu}, "rest": rest}

    def update(grads: Any, state: Any, params: Any, **inputs: Any) -> tuple[Any, Any]:
        ours = state["rest"]._replace(momentum=state["muon"]["mu"], adam_mu=state["adamw"]["mu"])
        updates, ours = tx.update(grads, ours, params, **inputs)
        return updates, renamed(ours)

    return optax.GradientTransformationExtraArgs(lambda params: renamed(tx.init(params)), update)


if __name__ == "__main__":
    optimizers.get_optimizer = get_optimizer
    app.run(train.main)
