"""The types that every layer shares, and how they are stored."""
