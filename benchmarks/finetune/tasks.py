"""What is fine-tuned: a pretrained model, on the source of Python's own modules.

A language model predicts the next token. An encoder says which module a window of tokens is from.
"""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as tf
from torch import Tensor

MODULES = ("argparse", "difflib", "doctest", "inspect", "ipaddress", "mailbox", "pickle", "tarfile")
TOKENS_PER_MODULE = 12_288
TOKENS_PER_STEP = 256
HELD_OUT_STEPS = 24


@dataclass(frozen=True)
class Task:
    """A model, and its batches as tensors of (batches, rows, ...)."""

    model: tf.PreTrainedModel
    inputs: Tensor
    labels: Tensor
    held_out_inputs: Tensor
    held_out_labels: Tensor


def load(name: str) -> Task:
    """Returns the task of the model with this hub name or folder. No two windows overlap."""
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    folder = Path(sysconfig.get_path("stdlib"))
    texts = [(folder / f"{module}.py").read_text("utf-8") for module in MODULES]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    tokens = torch.tensor([ids[:TOKENS_PER_MODULE] for ids in encoded])

    torch.manual_seed(0)
    if tokenizer.cls_token_id is None:
        length = 64
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        inputs = labels = keep_only_used_tokens(model, tokens.view(-1, length))
    else:
        length = 16
        model = tf.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, num_labels=len(MODULES)
        )
        windows = torch.nn.functional.pad(
            tokens.view(-1, length), (1, 0), value=tokenizer.cls_token_id
        )
        inputs = keep_only_used_tokens(model, windows)
        labels = torch.arange(len(MODULES)).repeat_interleave(TOKENS_PER_MODULE // length)

    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    order = order.view(-1, TOKENS_PER_STEP // length)
    held_out, train = order[:HELD_OUT_STEPS], order[HELD_OUT_STEPS:]
    return Task(model, inputs[train], labels[train], inputs[held_out], labels[held_out])


def keep_only_used_tokens(model: tf.PreTrainedModel, tokens: Tensor) -> Tensor:
    """Cuts the model's vocabulary to these tokens, and returns them under their new numbers.

    The whole vocabulary would take most of a small model's time.
    """
    used, renumbered = tokens.unique(return_inverse=True)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    with torch.no_grad():
        for rows in {x for table in tables if table is not None for x in table.parameters()}:
            rows[: len(used)] = rows[used]
    model.resize_token_embeddings(len(used))
    return renumbered
