"""Fit a model to given shapes, a block at a time, and distil the result."""
