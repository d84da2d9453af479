"""Times one optimizer step of both twins beside their peers: `python -m benchmarks.step`."""
