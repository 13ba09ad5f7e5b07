"""Estimators, resampling and what probes score. Pure tensor and array maths."""
