"""Directions inside and outside the spans of other directions."""
