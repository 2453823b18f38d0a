"""Measure a model, alone or beside its baseline."""
