"""The stages of a replay: a test suite's aten calls, repeated on a device."""
