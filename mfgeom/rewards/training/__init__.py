"""Teaching a model the maze, and checking that it has learned."""
