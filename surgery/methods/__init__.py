"""Maths on one layer's weights and statistics. No IO and no family names."""
