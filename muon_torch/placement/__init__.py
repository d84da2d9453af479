"""Where each parameter lies. Every way to shard a model comes down to boxes on a grid of ranks."""
