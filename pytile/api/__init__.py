"""The decorators and the compiled kernel, which `pytile` exports."""
