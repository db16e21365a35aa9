"""Windows that call nothing cost only their shims. The benchmark `many_windows` measures that with real servers."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from clients.real import witness_server
from clients.windows.client import Client
from clients.windows.laptop import Laptop, Server, new_laptop
from clients.windows.processes import anonymous_memory_of_program, memory_of_descendants
from load.usage import MIB
from rig import BINARY

SERVER = "db"
PROJECT_OF_EACH_WINDOW = ["shop"] * 6 + ["blog"] * 4
SHIM_BUDGET = 3 * MIB
# The message of a check that only debug builds have.
DEBUG_CHECK = b"unsafe precondition(s) violated: slice::from_raw_parts"


@pytest.fixture
def laptop(tmp_path: Path) -> Iterator[Laptop]:
    """Its lists are saved. Each process of its server that starts from now on leaves a file in `tmp_path`."""
    command = [sys.executable, witness_server.__file__, str(tmp_path), SERVER, "legacy"]
    projects = set(PROJECT_OF_EACH_WINDOW)
    with new_laptop([Server(SERVER, command, "query", {}, "{project}")], projects) as laptop:
        laptop.import_servers([])
        for project in projects:
            laptop.save_lists(SERVER, project)
        for record in tmp_path.iterdir():
            record.unlink()
        yield laptop


def open_window(laptop: Laptop, project: str) -> Client:
    client = laptop.start(SERVER, project)
    assert "query" in client.greet_and_list()
    return client


def test_ten_idle_windows_hold_no_server_until_one_calls(laptop: Laptop, tmp_path: Path) -> None:
    windows = [open_window(laptop, project) for project in PROJECT_OF_EACH_WINDOW]

    def servers_of_each_window() -> list[list[int]]:
        return [list(memory_of_descendants(window.process.pid)) for window in windows]

    assert servers_of_each_window() == [[]] * 10
    assert not list(tmp_path.iterdir())

    assert "db in blog" in windows[-1].call("query", {})

    *idle, [server] = servers_of_each_window()
    assert idle == [[]] * 9
    assert [record.name for record in tmp_path.iterdir()] == [f"{SERVER}.{server}.json"]


def test_a_shim_that_runs_a_server_stays_within_its_memory_budget(laptop: Laptop) -> None:
    window = open_window(laptop, PROJECT_OF_EACH_WINDOW[0])
    window.call("query", {})

    own = memory_of_descendants()[window.process.pid]["Anonymous"]
    if DEBUG_CHECK in BINARY.read_bytes():
        # An unoptimized program has far more to relocate, so only its heap and stacks are held to the budget.
        own -= anonymous_memory_of_program(window.process.pid)
    assert own < SHIM_BUDGET
