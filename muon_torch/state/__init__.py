"""The optimizer's state: how it is made, checked and loaded, and the form in which it is saved."""
