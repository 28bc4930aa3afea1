from tests.support.github.story import story, waits

__all__ = ["story", "waits"]
