"""Files and large tensors: atomic writes, versioned formats, and the size of the cache."""
