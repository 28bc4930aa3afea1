"""The options of `pytest --emulate-mps`. Every pytest run loads this file, so it imports only pytest."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("auditbot", "Apple's GPU, emulated by auditbot")
    group.addoption("--emulate-mps", action="store_true", help='Emulate the device "mps" on the CPU.')
    group.addoption("--known-failures", metavar="FILE", help="Expect the tests in FILE to fail on it.")
    group.addoption(
        "--update-known-failures",
        action="store_true",
        help="Add the tests that fail to that FILE, and remove those that pass.",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may ask which devices there are as it loads.
    if early_config.known_args_namespace.emulate_mps:
        from auditbot.pytest_plugin.emulation import Emulation

        early_config.pluginmanager.register(Emulation(early_config))


def pytest_configure(config: pytest.Config) -> None:
    if config.option.known_failures is not None and not config.option.emulate_mps:
        raise pytest.UsageError("--known-failures lists failures on the emulator. Add --emulate-mps.")
    if config.option.update_known_failures and config.option.known_failures is None:
        raise pytest.UsageError("--update-known-failures needs the file to write. Add --known-failures FILE.")
