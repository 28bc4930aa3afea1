"""Records the aten calls of a test suite on the CPU, and repeats each on a device."""
