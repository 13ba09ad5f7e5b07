"""From a file, a folder or a frame to one table of cells, and what each of its columns holds."""
