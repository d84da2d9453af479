"""The plan of a step: who owns which matrix, and where each part of it lies on its way.

A plan holds numbers and no memory, so it lasts while tensors move or are replaced by their like.
"""
