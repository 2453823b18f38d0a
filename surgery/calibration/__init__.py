"""The layer-by-layer pass that every calibrated conversion uses."""
