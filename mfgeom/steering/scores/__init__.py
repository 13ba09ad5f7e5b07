"""A task as tokens, and its exact scores under any hooks."""
