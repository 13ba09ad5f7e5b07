"""Writing results: one self-contained HTML report and the files beside it, for one model or many."""
