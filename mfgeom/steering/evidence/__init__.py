"""From effects to intervals, p-values against the nulls, and verdicts. Nothing here runs a model."""
