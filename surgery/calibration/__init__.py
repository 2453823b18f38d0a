"""The one layer-by-layer pass that every method which learns from text shares."""
