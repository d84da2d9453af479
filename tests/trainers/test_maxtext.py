"""MaxText's own trainer, with the example's optimizer, on one mesh and resumed on another.

Its own Muon is a baseline on meshes. MaxText needs Python 3.12 and JAX 0.12, so this runs where
the tests on the newest JAX do.
"""

import os
import runpy
import sys
from unittest import mock

import pytest

from muon_parity.oracle import Rule
from tests.trainers import recorded

pytestmark = pytest.mark.maxtext

OFFLINE = """
    skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
    monitor_step_time_deviation=false enable_gcp_goodput_metrics=false enable_tensorboard=false
    hardware=cpu dataset_type=synthetic jax_cache_dir= log_config=false
"""
TINY = """
    base_emb_dim=24 base_mlp_dim=36 base_num_query_heads=4 base_num_kv_heads=2 head_dim=8
    base_num_decoder_layers=5 vocab_size=42 max_target_length=16 per_device_batch_size=1
    attention=dot_product dtype=float32 remat_policy=none sharding_tolerance=1.0
"""
RECIPE = """
    learning_rate=0.02 learning_rate_schedule_steps=4 warmup_steps_fraction=0.0
    learning_rate_final_fraction=0.25 muon_beta=0.9 muon_weight_decay=0.1 adam_weight_decay=0.05
    skip_step_on_spikes=true async_checkpointing=false run_name=run
"""
MESHES = [
    "steps=2 ici_fsdp_parallelism=3 ici_tensor_parallelism=2",
    "steps=4 ici_fsdp_parallelism=2 ici_data_parallelism=3",
]
ZERO_1 = """
    steps=4 ici_fsdp_parallelism=1 ici_data_parallelism=6 shard_optimizer_over_data=true
    shard_mode=explicit
"""

TABLE, GAIN = Rule("adamw"), Rule("adamw", decay=False)
LAYER = {  # Axis 1 holds the layers.
    **{f"mlp.{name}.kernel": Rule(inputs=0, outputs=2) for name in ("wi_0", "wi_1", "wo")},
    **{
        f"self_attention.{name}.kernel": Rule(inputs=0, outputs=(2, 3))
        for name in ("query", "key", "value")
    },
    "self_attention.out.kernel": Rule(inputs=(0, 2), outputs=3),
    "pre_self_attention_layer_norm.scale": GAIN,
    "post_self_attention_layer_norm.scale": GAIN,
}
RULES = {f"decoder.layers.{name}": rule for name, rule in LAYER.items()} | {
    "token_embedder.embedding": TABLE,
    "decoder.decoder_norm.scale": GAIN,
    "decoder.logits_dense.kernel": TABLE,
}


def train(recorder, folder):
    from tests.jax_twin.conftest import _RegisteredTypes, tree_util

    vars(tree_util).setdefault("_registry", _RegisteredTypes())  # As the `nnx` fixture explains.
    from maxtext.optimizers import optimizers
    from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

    skip = optimizers.skip_step_on_spikes
    optimizers.skip_step_on_spikes = lambda *args: recorder.watch(skip(*args))
    for mesh in os.environ["MESHES"].split(";"):
        flags = f"{OFFLINE} {TINY} {RECIPE} {mesh}".split()
        sys.argv = [
            "",
            f"{MAXTEXT_CONFIGS_DIR}/base.yml",
            f"base_output_directory={folder}",
            *flags,
        ]
        with mock.patch("sys.exit"):  # Abseil exits when the trainer returns.
            runpy.run_path(str(recorded.ROOT / "examples/train_maxtext.py"), run_name="__main__")


@pytest.mark.parametrize("meshes", [MESHES, [ZERO_1]], ids=["resumed", "ZeRO-1"])
def test_training_and_resuming_follow_the_oracle(meshes, tmp_path):
    steps = recorded.run(__name__, tmp_path, DECOUPLE_GCLOUD="TRUE", MESHES=";".join(meshes))
    rates = [0.02, 0.01625, 0.00875, 0.005]  # Half a period of the cosine.
    options = {"momentum": 0.9, "weight_decay": 0.1, "adam_weight_decay": 0.05}
    recorded.assert_follows_oracle(steps, RULES, rates, **options)


def test_the_benchmark_has_maxtexts_muon_make_the_same_update():
    import jax

    from benchmarks.jax_mesh import MAXTEXT, transformation
    from tests.jax_twin.support import STACK, Leaf, Trial, make_mesh

    leaves = {"stack": Leaf((4, 8, 24), jax.P(None, "fsdp"), STACK)}
    mesh = make_mesh(jax.sharding.AxisType.Auto, fsdp=4)
    trial = Trial(leaves, mesh, ns_coefficients="original", scaling="original")
    tx = transformation(MAXTEXT, trial.shardings, (1, 2), learning_rate=0.02)
    trial.run(tx, steps=1)  # Later steps differ by its bias correction.


@pytest.mark.codegen
@pytest.mark.parametrize("layout", ["FSDP", "scanned on axis 1"])
def test_no_device_does_moves_or_holds_more_than_with_maxtexts_muon(layout):
    from benchmarks.jax_mesh import LAYOUTS, MAXTEXT, OURS, step_cost
    from benchmarks.shapes import llama

    ours, theirs = (step_cost(name, llama(8), LAYOUTS[layout]) for name in (OURS, MAXTEXT))
    assert theirs.collectives["all-to-all"]
    assert ours.flops <= theirs.flops
    assert ours.bytes_moved <= theirs.bytes_moved
    assert ours.temp_bytes <= theirs.temp_bytes
