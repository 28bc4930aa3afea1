import pytest
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.engine.recording import read_calls
from auditbot.worker.recorder import Recorder


@pytest.fixture
def record(tmp_path):
    """Record a function's calls into `tmp_path`, and return them with the recorder."""

    def record(work, **limits):
        recorder = Recorder(tmp_path, "recording", replace(load_config().replay, **limits))
        with recorder:
            work()
        recorder.close()
        return [recorded.call for recorded in read_calls(tmp_path)], recorder

    return record
