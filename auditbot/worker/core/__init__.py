"""What all parts of a worker use: running a case, and watching its aten calls."""
