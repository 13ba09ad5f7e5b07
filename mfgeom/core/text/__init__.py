"""Texts before any model sees them: conversations, names of positions, near duplicates and the split."""
