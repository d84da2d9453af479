"""The ranks of a job: their process groups, the order of their collectives, and their agreement."""
