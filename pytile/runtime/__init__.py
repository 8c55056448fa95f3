"""Everything between generated CUDA and a finished call: NVRTC, the driver, arrays, checks and packing.

Importing these modules loads neither torch, NVRTC nor the driver; each is loaded when first needed.
"""
