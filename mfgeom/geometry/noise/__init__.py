"""How much of a direction is sampling noise, and the cosines without it."""
