"""What knows nothing of kernels: the disk cache, the bundled headers, tracebacks, and what a Python object holds."""
