"""The one judge of values, under the sweep, replay, rewrites and `check`."""
