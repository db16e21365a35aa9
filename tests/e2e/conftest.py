import platform
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, expect, sync_playwright

from clients.real.turn import why_no_namespaces
from oauth.provider_site import Site
from rig import Rig

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

# These take longest. They start first, so that no worker is left alone with one at the end.
SLOWEST_FILES = [
    "test_soak.py",
    "test_packages.py",
    "test_differential.py",
    "test_chart.py",
    "test_long_calls.py",
    "test_real_clients.py",
    "test_conformance_client.py",
    "test_real_windows.py",
    "test_frameworks.py",
    "test_server_replicas.py",
]

expect.set_options(timeout=30_000)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture
def rig(tmp_path: Path) -> Iterator[Rig]:
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def site(rig: Rig) -> Iterator[Site]:
    site = Site(rig)
    threading.Thread(target=site.server.serve_forever, args=[0.05], daemon=True).start()
    yield site
    site.server.shutdown()
    site.server.server_close()


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="session")
def applications_can_run() -> None:
    if platform.machine() != "x86_64":
        pytest.skip("the applications are installed for x86-64 only")
    if reason := why_no_namespaces():
        pytest.skip(f"real clients run only in a network namespace, and none can be made here: {reason}")
