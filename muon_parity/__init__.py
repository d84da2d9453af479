"""Checks the installed twins against each other and against an independent float64 oracle."""

from muon_parity.same_update import assert_same_update

__all__ = ["assert_same_update"]
