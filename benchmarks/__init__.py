"""Side-by-side timings. `python -m benchmarks` runs them and rewrites the tables in docs/benchmarks.md."""
