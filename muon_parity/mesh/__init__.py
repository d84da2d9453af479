"""Drivers that shard each twin over a 2 x 2 mesh of CPUs: simulated devices, and real ranks."""

from muon_parity.checks import ILL_CONDITIONED_LIMIT, REPRODUCIBLE_LIMIT, ROUNDED_LIMIT, Check

SHAPE = 2, 2
SIZE = 4

# For each axis of the mesh, the axis of a parameter that it cuts, or None for replicas.
Layout = tuple[int | None, ...]
LAYOUTS: dict[str, Layout] = {"FSDP x TP": (0, 1), "HSDP": (None, 0)}

# Each with its layout and the type of JAX's axes.
CHECKS = [
    ("FSDP x TP", "Explicit", Check({})),
    ("HSDP", "Auto", Check({}, "real", ILL_CONDITIONED_LIMIT)),
    ("FSDP x TP", "Auto", Check({"normuon": True})),
    ("HSDP", "Explicit", Check({"dion_fraction": 0.25})),
    ("FSDP x TP", "Explicit", Check({"wire_dtype": "int8"}, limit=ROUNDED_LIMIT)),
    ("FSDP x TP", "Explicit", Check({"reproducible": True}, "real", REPRODUCIBLE_LIMIT)),
]
