"""One module for each of the hardware's units: when it can be used, and the code that uses it."""
