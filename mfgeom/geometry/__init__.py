"""How directions relate: cosines, spectra, trees, subspaces and their tests. Pure tensor and array maths."""
