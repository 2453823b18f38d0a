"""A model's attention as its config describes it, and the layout of its weights."""
