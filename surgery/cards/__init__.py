"""The model card, and Markdown in which any text stays text."""
