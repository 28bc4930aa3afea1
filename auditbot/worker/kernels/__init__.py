"""One aten call by itself: captured as data, and written as a script."""
