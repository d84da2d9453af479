"""Checks the installed twins against each other and against an independent float64 oracle."""
