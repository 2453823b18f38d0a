"""Choose a shape for each layer, within a budget."""
