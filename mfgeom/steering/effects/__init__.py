"""What editing a direction does to the scores: exactly (`sweeps`), or to first order (`linearised`)."""
