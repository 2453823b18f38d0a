"""Uptraining: one loop that recovers any converted model."""
