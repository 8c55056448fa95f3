"""Before the passes, for the whole program: the width of each exact integer operation."""
