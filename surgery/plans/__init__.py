"""From flags or --layers to a shape for each layer, and back. No torch."""
