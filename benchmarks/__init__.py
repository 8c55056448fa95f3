"""Checks results, then times pytile beside its peers on one GPU: `python -m benchmarks`."""
