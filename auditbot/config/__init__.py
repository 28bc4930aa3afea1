"""The configuration: its types in `schema`, and how files become one in `loading`."""

from auditbot.config.loading import load_config
from auditbot.config.schema import Config

__all__ = ["Config", "load_config"]
