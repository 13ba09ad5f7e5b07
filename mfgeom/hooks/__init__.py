"""Capture and edits: what is read or written, and at which tokens."""
