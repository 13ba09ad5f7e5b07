"""Tasks whose score is a judge's rating of freely sampled replies."""
