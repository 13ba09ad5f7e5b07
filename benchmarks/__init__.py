"""Side-by-side timings. `python -m benchmarks` runs the headline suite and rewrites its table in docs/benchmarks.md."""
