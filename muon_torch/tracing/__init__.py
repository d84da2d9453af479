"""Reads the rules from a forward pass, by watching the operators that it calls."""
