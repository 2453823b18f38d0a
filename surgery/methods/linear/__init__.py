"""Linear attention in place of a softmax layer: its start, its fit, and widening it later."""
