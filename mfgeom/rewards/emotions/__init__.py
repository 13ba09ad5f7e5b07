"""Emotion vectors, the texts that they come from, and their place beside Mold and Gold."""
