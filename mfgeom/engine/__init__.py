"""The batch, the one loop of passes, and every fast path."""
