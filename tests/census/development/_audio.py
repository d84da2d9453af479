"""Imports torchaudio without its compiled operators, which need a build of torch for CUDA."""

from unittest import mock

with mock.patch("pathlib.Path.glob", return_value=[]):
    import torchaudio

__all__ = ["torchaudio"]
