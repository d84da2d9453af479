"""Gives every test eight simulated CPU devices, before anything imports JAX."""

import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
