"""pytile."""
