"""Running kernels without a GPU: the interpreter of tile IR, and the emulator of generated CUDA."""
