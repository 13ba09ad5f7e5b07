"""What a set of concepts looks like as a whole: its regime, dimensions, trees, clusters and groups."""
