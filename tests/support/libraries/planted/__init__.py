"""A small library with one fault of each kind, and healthy look-alikes."""

__version__ = "1.0"

from planted.faulty import *  # noqa: F403
from planted.healthy import *  # noqa: F403
