"""The FSDP2 x TP example, started by torchrun as a user would."""

import argparse
import contextlib
import io
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from examples import train_fsdp2_tp
from muon_parity.oracle import relative_error
from tests.torch_twin.layouts import mesh
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import assert_identical

ROOT = Path(__file__).parents[2]


def torchrun(ranks, tp, out):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1"
    script = f"examples/train_fsdp2_tp.py --tp {tp} --steps 12 --save-every 6 --batch-size 8"
    script += " --lr 0.01 --text LICENSE"
    result = subprocess.run(
        [sys.executable, *f"{launcher} --master-port {port} {script}".split(), "--out", out],
        cwd=ROOT,
        env=os.environ
        | {
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def _resume(tp, out):
    # Forked ranks start much sooner than torchrun's, and run the same function.
    args = argparse.Namespace(out=out, steps=12, save_every=6, batch_size=8, lr=0.01)
    text = torch.tensor(list((ROOT / "LICENSE").read_bytes()), dtype=torch.uint8)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train_fsdp2_tp.train(args, text, mesh(data=dist.get_world_size() // tp, tp=tp))
    return output.getvalue()


def final_state(out):
    dcp_to_torch_save(out / "step-000000012", out / "whole.pt")
    run = torch.load(out / "whole.pt", weights_only=True)["run"]
    return run["model"], run["optimizer"]["state"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_resumed_run_equals_the_uninterrupted_one(tmp_path):
    whole, same, resharded = (tmp_path / name for name in ("whole", "same", "resharded"))
    first, last = map(float, re.findall(r"loss ([\d.]+)", torchrun(4, 2, whole)))
    assert last < first < 5.5  # Guessing gives ln 256 = 5.55.
    for out in (same, resharded):  # As if the job was killed during its last save.
        shutil.copytree(whole, out)
        (out / "step-000000012" / ".metadata").unlink()

    assert "Resumed after step 6" in run_on_ranks(_resume, 4, 2, same)[0]
    assert_identical(final_state(same), final_state(whole))

    assert "Resumed after step 6" in run_on_ranks(_resume, 2, 1, resharded)[0]
    weights = final_state(resharded)[0]
    for name, expected in final_state(whole)[0].items():
        assert relative_error(weights[name], expected) < 1e-3, name
