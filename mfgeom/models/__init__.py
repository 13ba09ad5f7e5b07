"""Configs, loading and rendering text to tokens. Only this package imports TransformerLens."""
