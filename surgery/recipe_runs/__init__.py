"""Run a recipe's stages, and reuse those that have finished."""
