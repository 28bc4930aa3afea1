"""A call in the other ways that people really make it: half precision, autocast, backward, other layouts."""
