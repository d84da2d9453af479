"""Compares the updates of a JAX model and a torch model. It needs both frameworks.

`compare` asks each twin what it would do (`twins`), pairs the parameters (`pairs`), compares their
routes (`routes`), and steps one of each kind (`samples`, `values`). `advice` and `report` say what
differs.
"""
