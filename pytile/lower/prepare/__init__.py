"""The first stage: bring a kernel to a normal form, and refuse what cannot be right."""
