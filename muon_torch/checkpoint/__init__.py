"""The `state_dict` and pickles: what is saved, and the checks before it is loaded."""
