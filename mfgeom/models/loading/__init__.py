"""From a config, or a model that the user loaded, to a TransformerLens model."""
