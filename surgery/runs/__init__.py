"""Run a recipe's stages or a sweep's points, and reuse those that have finished."""
