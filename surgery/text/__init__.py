"""The text that a run learns from: the user's, the shipped documents, and what the model writes."""
