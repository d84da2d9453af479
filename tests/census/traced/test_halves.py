"""Each model of each half keeps its result. One that gets better leaves the list of misses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.census.traced.judge import RAISES, RIGHT, WRONG, Score

CENSUS = Path(__file__).parents[1]
SAMPLE = "haiku", "peft"  # The development environment has both.
SIZES = {"development": 175, "held_out": 65}
# Where the defaults differ from trace.
DEFAULTS = {
    "development": {
        "deepctr_torch/dcn": RAISES,
        "deepctr_torch/dcn_mix": RAISES,
        "dnc/copier": WRONG,
        "evojax/attention_neuron": WRONG,
        "flowjax/coupling": WRONG,
        "flowjax/autoregressive_splines": WRONG,
        "jax_resnet/resnext": WRONG,
        "jax_resnet/resnest": WRONG,
        "jumanji/travelling_salesman": WRONG,
        "kornia/rtdetr": WRONG,
        "kornia/face_detector": WRONG,
        "kornia/hardnet": WRONG,
        "neuralforecast/n_beats": WRONG,
        "neuralforecast/n_hits": WRONG,
        "openunmix/separator": WRONG,
        "pfrl/rainbow": WRONG,
        "pytorch_tabnet/pretraining": WRONG,
        "segment_anything/sam": WRONG,
        "torch_geometric/gat": WRONG,
        "torch_geometric/gated": RAISES,
        "torch_geometric_temporal/astgcn": RAISES,
        "torchaudio/wav2letter": WRONG,
        "torchaudio/tacotron": WRONG,
        "torchrl/noisy_dqn": WRONG,
        "vit_pytorch/class_attention": WRONG,
        "vit_pytorch/masked_autoencoder": WRONG,
    },
    "held_out": {
        "asteroid/conv_tasnet": WRONG,
        "demucs/waveform": WRONG,
        "gluonts/temporal_fusion": WRONG,
        "gluonts/tide": WRONG,
        "litgpt/llama2_lora": WRONG,
        "lycoris/locon": WRONG,
        "monai/unet": WRONG,
        "ncps/ltc": WRONG,
        "open_clip/vit": WRONG,
        "open_clip/resnet": WRONG,
        "pdequinox/unet": RAISES,
        "torch_rechub/dcn_v2": RAISES,
        "ultralytics/yolov8n": WRONG,
        "ultralytics/yolo11n_seg": WRONG,
        "xlstm/language_model": RAISES,
    },
}
# Where trace differs from the labels.
TRACE = {
    "development": {},
    "held_out": {"monai/unet": WRONG, "torch_rechub/dssm": WRONG, "ultralytics/yolo11n_seg": WRONG},
}


def census(half, names, folder):
    """Returns each model's result. The half's packages stay in a process of their own."""
    output = folder / "results.json"
    command = [sys.executable, "-m", "tests.census", half, *names, "--json", output]
    subprocess.run(command, cwd=CENSUS.parents[1], check=True)
    return {result["name"]: result for result in json.loads(output.read_text())}


def check(half, results):
    for failure in ("broken", "misfit"):
        assert {name: x[failure] for name, x in results.items() if x[failure]} == {}
    for field, known in (("defaults", DEFAULTS), ("trace_by_labels", TRACE)):
        outcomes = {name: Score(**x[field]).outcome for name, x in results.items() if x[field]}
        misses = {name: outcome for name, outcome in outcomes.items() if outcome != RIGHT}
        assert misses == {name: x for name, x in known[half].items() if name in results}, field


@pytest.mark.census
def test_a_sample(tmp_path):
    results = census("development", SAMPLE, tmp_path)
    assert len(results) == 10
    check("development", results)


@pytest.mark.slow
@pytest.mark.parametrize("half", sorted(x.parent.name for x in CENSUS.glob("*/requirements.txt")))
def test_a_half(half, tmp_path):
    results = census(half, (), tmp_path)
    assert len(results) == SIZES[half]
    assert {*DEFAULTS[half], *TRACE[half]} <= results.keys()
    check(half, results)
    # The judge must not pass the defaults by allowing everything.
    scores = [x["defaults"] for x in results.values() if x["defaults"]]
    assert sum(x["open_tensors"] for x in scores) < 0.1 * sum(x["tensors"] for x in scores)
