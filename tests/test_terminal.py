import os
import subprocess
import sys


def test_a_log_that_takes_only_ascii_still_gets_the_text():
    program = "from auditbot.terminal import say; say('2\\u00d7 \\x1b[31m')"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, check=True
    )
    assert printed.stdout == b"2\\xd7 \\x1b[31m\n"
