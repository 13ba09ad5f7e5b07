"""Vectors from the means of several classes, the layers that suit them, and banks of concepts."""
