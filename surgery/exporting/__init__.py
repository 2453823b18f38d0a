"""Rewrite a checkpoint for where it is served: as a stock architecture, or as GGUF."""
