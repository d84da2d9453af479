"""One run, by the recipe of Transformers' `Trainer`, with a tenth of the steps as warm-up."""

import copy
from typing import NamedTuple

import peft
import torch
import transformers as tf
from torch import Tensor, nn

import muon_torch
from benchmarks.finetune.tasks import Task

MEASURE_EVERY = 10


class Run(NamedTuple):
    """What sets a run apart. The seed picks the batches, their order, and LoRA's start."""

    model: str
    method: str
    optimizer: str
    rate: float
    steps: int
    seed: int


class Result(NamedTuple):
    """A run's held-out loss, and how the matrices that Muon would take moved, on average.

    Attributes:
        loss: After the last step.
        size: The root mean square of a step, over the rate.
        focus: The share of a step's squared norm that lies in its largest singular value.
        distance: The root mean square of all steps together, over the sum of their rates.
    """

    loss: float
    size: float
    focus: float
    distance: float


def train(task: Task, run: Run) -> Result:
    """Fine-tunes a copy of the task's model, without dropout or weight decay."""
    torch.manual_seed(run.seed)
    batches = torch.randperm(len(task.inputs)).repeat(run.steps // len(task.inputs) + 1)
    model = copy.deepcopy(task.model)
    model = (with_lora(model) if run.method == "lora" else model).eval()
    muon = muon_torch.Muon(model, lr=run.rate, adam_b2=0.999)
    adamw = torch.optim.AdamW(model.parameters(), lr=run.rate, weight_decay=0.0, fused=True)
    optimizer = {"Muon": muon, "AdamW": adamw}[run.optimizer]
    schedule = tf.get_linear_schedule_with_warmup(optimizer, run.steps // 10, run.steps)
    routed = [x for group in muon.param_groups if group["use_muon"] for x in group["params"]]
    matrices = [x.detach() for x in routed if x.requires_grad]

    start = [x.clone() for x in matrices]
    rates, sizes, focuses = [], [], []
    for step, batch in enumerate(batches[: run.steps], 1):
        model(input_ids=task.inputs[batch], labels=task.labels[batch]).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rates.append(schedule.get_last_lr()[0])
        is_measured = step % MEASURE_EVERY == MEASURE_EVERY // 2
        before = [x.clone() for x in matrices] if is_measured else []
        optimizer.step()
        schedule.step()
        model.zero_grad()
        for old, new in zip(before, matrices, strict=False):
            sizes.append(rms(new - old) / rates[-1])
            focuses.append(focus(new - old))

    distances = [rms(new - old) / sum(rates) for old, new in zip(start, matrices, strict=True)]
    means = (torch.stack(x).nanmean().item() for x in (sizes, focuses, distances))
    return Result(held_out_loss(model, task), *means)


def with_lora(model: tf.PreTrainedModel) -> nn.Module:
    """Adds adapters of rank 8 to every linear layer but the head. A new head is trained in full."""
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
        r=8,
        lora_alpha=16,
        target_modules="all-linear",
    )
    return peft.get_peft_model(model, config)


@torch.no_grad()
def held_out_loss(model: nn.Module, task: Task) -> float:
    """Returns the mean cross-entropy of the held-out batches."""
    batches = zip(task.held_out_inputs, task.held_out_labels, strict=True)
    return torch.stack([model(input_ids=x, labels=y).loss for x, y in batches]).mean().item()


def rms(x: Tensor) -> Tensor:
    """Returns the root mean square."""
    return x.square().mean().sqrt()


def focus(x: Tensor) -> Tensor:
    """Returns the largest singular value's share of the squared norm, or NaN if there is none."""
    if not x.isfinite().all():
        return torch.tensor(torch.nan)
    return torch.svd_lowrank(x, q=8)[1][0].square() / x.square().sum()
