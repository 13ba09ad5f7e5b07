"""The maze: its rules, its words, and walks through it."""
