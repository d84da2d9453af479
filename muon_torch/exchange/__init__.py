"""What travels between the ranks in a step, and in which form."""
