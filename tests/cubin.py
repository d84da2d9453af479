"""Reads what NVIDIA's assembler has made of a kernel, with the tool that Triton ships."""

import re
import subprocess
import tempfile


def spilled_bytes(cubin):
    """Returns each thread's stack and local memory, which is where registers spill to."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))
