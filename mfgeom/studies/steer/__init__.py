"""What `mfgeom steer` computes (`study`), and how it words that (`sections`)."""
