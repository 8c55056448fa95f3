"""The sixth stage: write each thread's code."""
