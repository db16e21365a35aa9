"""The wheel and the release archive, made from the binary under test and installed as a user would."""

import filecmp
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path
from typing import Any

import pytest

from rig import BINARY, E2E, ROOT, TOOLS, Proxy, Rig, free_port, http, until

PACKAGE = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]
VERSION = PACKAGE["version"]
EXAMPLE = ROOT / "proxy-config.example.json"


def run(*argv: str | Path, **options: Any) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return str(done.stdout)


def new_user(rig: Rig) -> dict[str, str]:
    """An environment with an empty home folder, and none of the tests' tools or settings."""
    return {"HOME": str(rig.folder / "home"), "PATH": "/usr/bin:/bin"}


def assert_serves(rig: Rig, config: Path, *command: str | Path) -> None:
    port, ops_port = free_port(), free_port()
    addresses = ["--listen", f"127.0.0.1:{port}", "--ops-listen", f"127.0.0.1:{ops_port}"]
    process = rig.spawn("proxy", [*command, "serve", "--config", config, *addresses], env=new_user(rig))
    proxy = Proxy(process, config, port, ops_port)
    until(lambda: process.poll() is not None or http("GET", f"{proxy.ops}/readyz")[0] == 200, "the proxy")
    assert process.poll() is None, (rig.folder / "proxy.log").read_text()

    assert proxy.call("demo__echo", {"text": "hello"})["result"]["content"][0]["text"] == "hello"
    process.terminate()
    assert process.wait(60) == 0


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheel")
    # maturin may move or patch the binary that cargo reports, so it gets a copy.
    prebuilt = shutil.copy(BINARY, folder / "mcp-sidecar")
    env = {"CARGO": str(E2E / "packages/prebuilt_cargo.py"), "PREBUILT": str(prebuilt), "CARGO_NET_OFFLINE": "true"}
    options: list[str | Path] = ["--compression-level", "1", "--target-dir", folder / "target", "--out", folder]
    run("maturin", "build", *options, cwd=ROOT, env=os.environ | env)
    [wheel] = folder.glob("*.whl")
    return wheel


def test_the_wheel_describes_the_crate_and_fits_any_python(wheel: Path) -> None:
    assert wheel.name.startswith(f"mcp_sidecar-{VERSION}-py3-none-manylinux_")
    info = zipfile.Path(wheel, f"mcp_sidecar-{VERSION}.dist-info/")
    metadata = message_from_bytes((info / "METADATA").read_bytes())
    assert metadata["Summary"] == PACKAGE["description"]
    assert metadata["License"] == PACKAGE["license"]
    assert "Requires-Dist" not in metadata
    assert (info / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_the_wheel_installs_in_an_empty_environment_and_serves_the_example(rig: Rig, wheel: Path) -> None:
    venv = rig.folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-index", wheel, env=new_user(rig))

    assert filecmp.cmp(venv / "bin/mcp-sidecar", BINARY, shallow=False)
    assert_serves(rig, EXAMPLE, venv / "bin/mcp-sidecar")


def test_uvx_serves_the_example_from_the_wheel(rig: Rig, wheel: Path) -> None:
    assert_serves(rig, EXAMPLE, TOOLS / "python/bin/uvx", "--offline", "--no-index", "--from", wheel, "mcp-sidecar")


def test_the_archive_matches_its_checksum_and_serves_its_example(rig: Rig) -> None:
    name = f"mcp-sidecar-{VERSION}-some-target"
    printed = run(ROOT / "scripts/archive", BINARY, "some-target", "new folder", cwd=rig.folder, umask=0o077)
    assert printed == f"new folder/{name}.tar.gz\n"
    archive = rig.folder / printed.strip()
    run("sha256sum", "--check", f"{archive.name}.sha256", cwd=archive.parent)

    with tarfile.open(archive) as members:
        assert {member.name: (member.mode, member.uid) for member in members} == {
            name: (0o755, 0),
            f"{name}/mcp-sidecar": (0o755, 0),
            f"{name}/LICENSE": (0o644, 0),
            f"{name}/README.md": (0o644, 0),
            f"{name}/proxy-config.example.json": (0o644, 0),
            f"{name}/proxy-config.schema.json": (0o644, 0),
        }
    run("tar", "-xzf", archive, cwd=rig.folder)
    assert_serves(rig, rig.folder / name / EXAMPLE.name, rig.folder / name / "mcp-sidecar")


def test_a_tag_must_name_the_version_of_the_crate_and_the_chart() -> None:
    run(ROOT / "scripts/check-tag", f"v{VERSION}")
    wrong = subprocess.run([ROOT / "scripts/check-tag", f"v{VERSION}1"], capture_output=True, text=True)
    assert wrong.returncode == 1
    assert "Cargo.toml" in wrong.stderr and "Chart.yaml" in wrong.stderr
