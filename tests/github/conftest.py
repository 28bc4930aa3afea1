from tests.support.github.story import story

__all__ = ["story"]
