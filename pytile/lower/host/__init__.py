"""The last stage: split the launch from the kernel, and tidy the code for NVRTC."""
