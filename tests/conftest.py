import os
import signal
import tempfile

# A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The key that seals run folders and the cache of calls go here, and not into the home folder.
STATE = tempfile.TemporaryDirectory(prefix="state-")
os.environ["XDG_STATE_HOME"] = os.environ["XDG_CACHE_HOME"] = STATE.name

# A lone worker takes all threads, and the other tests need the cores.
os.environ["OMP_NUM_THREADS"] = "1"

collect_ignore = ["data"]  # Released run folders hold tests of their own.

# Their tests start real workers. Run first, they do not leave one core working alone at the end.
SLOWEST_FOLDERS = [
    "sweep",
    "rewrites",
    "tests",
    "action",
    "replay",
    "review",
    "bisect",
    "check",
    "devices",
    "plugin",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))
