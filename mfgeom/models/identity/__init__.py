"""Which exact weights a name stands for: its files, hashes, revisions and checkpoints."""
