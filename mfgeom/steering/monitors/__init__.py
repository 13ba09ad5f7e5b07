"""Directions that watch texts at a stated rate of false alarms, and edits that act only when they do."""
