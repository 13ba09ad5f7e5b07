"""Loading models, capturing activations and editing them. Only this layer imports TransformerLens, and lazily."""
