"""examples/finetune_hf.py, and real pretrained models through Trainer."""

import codecs
import json
import runpy
import types
from pathlib import Path

import pytest
import torch
import transformers as tf

from tests.torch_twin.hf import tiny
from tests.torch_twin.hf.test_resume import run_and_resume
from tests.torch_twin.ranks import run_on_ranks

SCRIPT = Path(__file__).parents[3] / "examples" / "finetune_hf.py"
example = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))

TEXT = "Café — naïve\nsecond line\n"
SMALLEST = "distilbert/distilgpt2"


def ledger(lines):
    """Lines of one pattern, no two alike, so the held-out loss falls only by learning it."""
    goods = ["flax", "tin", "salt", "amber", "wool", "pitch", "rye"]
    return "".join(
        f"Ferry {17 * n % 101} lands {goods[n % 7]} at pier {n % 9}; the toll is waived.\n"
        for n in range(lines)
    )


def read(path, *flags):
    arguments = example.parse_arguments([str(path), *flags])
    return example.read_text(arguments.text, arguments.encoding)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (TEXT.encode(), []),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), []),
        (TEXT.encode("utf-16"), ["--encoding=utf-16"]),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), ["--encoding=utf-16"]),
        (TEXT.encode("cp1252"), ["--encoding=cp1252"]),
    ],
)
def test_reads_text_as_editors_save_it(tmp_path, content, flags):
    (tmp_path / "text").write_bytes(content)
    assert read(tmp_path / "text", *flags) == TEXT


@pytest.mark.parametrize(
    "content", [TEXT.encode("cp1252"), TEXT.encode("utf-16"), "no mark".encode("utf-16-le"), None]
)
def test_does_not_guess_an_encoding(tmp_path, content):
    if content is not None:
        (tmp_path / "notes").write_bytes(content)
    with pytest.raises(SystemExit, match=r"notes.*--encoding"):
        read(tmp_path / "notes")


def test_holds_out_the_end_of_the_text():
    train, held_out = example.split_examples(list(range(83)), 4)
    assert [token for row in train for token in row["input_ids"]] == list(range(72))
    assert [token for row in held_out for token in row["labels"]] == list(range(72, 80))
    with pytest.raises(SystemExit, match="7 tokens and --length is 4"):
        example.split_examples(list(range(7)), 4)


@pytest.mark.parametrize(
    ("flags", "rate"), [([], 1e-4), (["--lora=8"], 8e-4), (["--lora=8", "--lr=0"], 0)]
)
def test_the_rate_follows_the_method_unless_it_is_given(flags, rate):
    assert example.parse_arguments(["text", *flags]).lr == rate


def test_lora_saves_the_adapters_that_lowered_the_loss(tmp_path):
    (tmp_path / "ledger.txt").write_text(ledger(10))
    base, output = tiny.save("llama", tmp_path / "base"), tmp_path / "out"
    options = [f"--model={base}", "--lora=2", "--steps=20", "--length=12", "--lr=1e-2"]
    before, after = example.main([str(tmp_path / "ledger.txt"), f"--output={output}", *options])
    assert after < before - 0.02
    assert json.loads((output / "adapter_config.json").read_text())["r"] == 2
    _, held_out = example.split_examples(list(ledger(10).encode()), 12)
    saved = tf.AutoModelForCausalLM.from_pretrained(output)
    assert saved(**tiny.batch(held_out)).loss.item() == pytest.approx(after, rel=1e-5)


@pytest.mark.slow
def test_held_out_loss_of_the_default_model_falls(tmp_path):
    (tmp_path / "ledger.txt").write_text(ledger(30))
    options = ["--steps=3", "--batch-size=2", "--length=32", "--lr=1e-3", "--qk-clip=100"]
    output = tmp_path / "out"
    before, after = example.main([str(tmp_path / "ledger.txt"), f"--output={output}", *options])
    assert after < 0.8 * before
    assert json.loads((output / "config.json").read_text())["num_hidden_layers"] == 30
    assert (output / "tokenizer.json").exists()


def pretrained():
    """The embeddings and the first block of a real model: all of it would take many minutes."""
    return tf.AutoModelForCausalLM.from_pretrained(SMALLEST, n_layer=1, dtype=torch.float32)


def resume_pretrained(folder, modes):
    rows, _ = example.split_examples(
        tf.AutoTokenizer.from_pretrained(SMALLEST)(ledger(9))[0].ids, 8
    )
    settings = dict(max_steps=2, learning_rate=3e-4, per_device_train_batch_size=1)
    return [
        run_and_resume(pretrained, rows, folder / mode, mode, 5.0, **settings)[1] for mode in modes
    ]


@pytest.mark.slow
@pytest.mark.parametrize("modes", [["one device"], ["ddp", "fsdp, full checkpoint"]], ids=str)
def test_a_pretrained_model_resumes_exactly(tmp_path, modes):
    pretrained()  # Downloads once, and not on every rank.
    if modes == ["one device"]:
        runs = resume_pretrained(tmp_path, modes)
    else:
        runs, _ = run_on_ranks(resume_pretrained, 2, tmp_path, modes, timeout=600)
    assert all(logs[0]["qk_clip/clipped_heads"] > 0 for logs in runs)
