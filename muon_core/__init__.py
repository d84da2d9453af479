"""The decisions that both twins share. It imports no framework.

Names, shapes and mesh sizes go in; frozen, hashable plans come out. This package is internal:
`muon_jax` and `muon_torch` export what users need of it.
"""
