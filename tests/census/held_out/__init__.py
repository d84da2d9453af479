"""The half of the census that the router is not developed on. Do not tune the router on it.

Its labels are model-labelled, from each model's source and without running the router or `trace`.
"""

import os
import tempfile

# Some libraries write settings and caches as they are imported, and one looks for a network.
_SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    MPLCONFIGDIR=_SCRATCH.name,
    YOLO_CONFIG_DIR=_SCRATCH.name,
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
)
