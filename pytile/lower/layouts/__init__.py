"""The fourth stage: decide which thread holds which element."""
