"""The Mold and Gold vectors: reading them from checkpoints, and measuring how they lie."""
