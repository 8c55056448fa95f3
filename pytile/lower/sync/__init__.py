"""The fifth stage: place shared memory, and order the accesses to it."""
