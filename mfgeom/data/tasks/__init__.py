"""Prompt tables: what a causal check scores, and the wordings that balance it."""
