"""Several conversions of one model, scored on the same text."""
