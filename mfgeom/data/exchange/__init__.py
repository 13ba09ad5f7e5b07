"""Other tools' formats: llama.cpp's control vectors, deepsteer's archives and CSV tables."""
