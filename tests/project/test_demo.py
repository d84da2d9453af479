import gzip
import re
import sys

import numpy as np
import pytest
import torch
from flax import nnx

from examples.demo import model, report, text, twin
from examples.demo.__main__ import main
from tests.project.support import run

SAMPLE = "".join(f"Ligne {n}: déjà vu, 你好.\n" for n in range(500))


def number(pattern, output):
    return float(re.search(pattern, output)[1])


@pytest.mark.slow
@pytest.mark.codegen
def test_a_short_run_learns_a_users_text_and_the_twins_agree(tmp_path, capsys):
    (tmp_path / "my notes.txt").write_text(SAMPLE, encoding="utf-8")
    main(["--text", str(tmp_path / "my notes.txt"), "--steps=12", f"--out={tmp_path / 'plots'}"])
    output = capsys.readouterr().out
    assert f"{len(SAMPLE.encode()):,} bytes" in output
    assert "4 data x 2 model" in output
    assert "JAX:     8 x cpu, plain back end\nPyTorch: cpu, plain back end" in output
    assert number(r"ended at (\d\.\d+)", output) < np.log(text.VOCABULARY) / 2
    assert 0 < number(r"differ by at most (\S+)", output) < 1e-3
    assert (tmp_path / "plots" / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_muon_needs_at_most_two_thirds_of_adamws_steps(tmp_path):
    output = run(sys.executable, "-m", "examples.demo", "--out", tmp_path)
    assert number(r"at step (\d+)", output) <= 2 / 3 * number(r"at step \d+ of (\d+)", output)
    assert number(r"differ by at most (\S+)", output) < 1e-3


def test_the_two_models_compute_the_same_logits():
    flax_model, torch_model = model.Transformer(nnx.Rngs(0)), twin.Transformer()
    torch_model.load_state_dict(twin.to_torch(nnx.state(flax_model)))
    tokens = np.random.default_rng(0).integers(text.VOCABULARY, size=(2, 16))
    expected = nnx.jit(model.Transformer.__call__)(flax_model, tokens)
    np.testing.assert_allclose(torch_model(torch.tensor(tokens)).detach(), expected, atol=2e-5)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(SAMPLE, encoding=encoding, newline=newline)
    assert text.read(tmp_path / "text") == SAMPLE.encode()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "gb18030"])
def test_another_encoding_is_read_when_named(encoding, tmp_path):
    (tmp_path / "text").write_text(SAMPLE, encoding=encoding, newline="\r\n")
    assert text.read(tmp_path / "text", encoding) == SAMPLE.encode()
    (tmp_path / "text").write_text("你好", encoding=encoding)
    with pytest.raises(SystemExit, match="text has 6 bytes"):
        main(["--text", str(tmp_path / "text"), "--encoding", encoding, "--out", str(tmp_path)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*book: .*No such file"),
        (b"", "book has 0 bytes"),
        (b"Too short.", "book has 10 bytes. Name a file of 10,000 or more"),
        (gzip.compress(SAMPLE.encode(), mtime=0), "cannot read .*book: .*plain text file"),
        (SAMPLE.encode("utf-16"), "cannot read .*book: .*--encoding utf-16"),
        ("No mark.".encode("utf-16-le"), "book is not plain text.*--encoding utf-16"),
    ],
    ids=["missing", "empty", "short", "compressed", "utf-16", "unmarked"],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "book").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main(["--text", str(tmp_path / "book"), "--out", str(tmp_path)])


def test_the_held_out_text_is_never_trained_on():
    tokens, held_out = text.split(b"a" * 9000 + b"b" * 1000)
    assert set(tokens) == {ord("a")}
    assert set(held_out.flat) == {ord("b")}


def test_the_verdict_follows_the_curves():
    fast, slow = {10: 3.0, 20: 2.0, 30: 1.5, 40: 1.0}, {10: 3.0, 20: 2.5, 30: 2.2, 40: 2.0}
    assert "final loss of 2.000 at step 20 of 40 (50%" in report.verdict(fast, slow)
    assert "did not reach" in report.verdict(slow, fast)
