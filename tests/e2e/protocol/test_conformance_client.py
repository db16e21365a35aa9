"""The official conformance suite's client scenarios, with the proxy as the client."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rig import BINARY, CONFORMANCE_SUITE, E2E, MODERN

COUNTS = {"2025-11-25": 18, MODERN: 32}
REQUIRED = {it: yaml.safe_load((CONFORMANCE_SUITE / f"requirements/{it}.yaml").read_text())["client"] for it in COUNTS}

# Here the suite accepts a client that fails for any reason, so the proxy must also give the right one.
REFUSALS = {
    "auth/scope-retry-limit": "needs_auth",
    "auth/resource-mismatch": "resource mismatch",
    "auth/iss-supported-missing": "missing required issuer",
    "auth/iss-wrong-issuer": "issuer mismatch",
    "auth/iss-unexpected": "issuer mismatch",
    "auth/iss-normalized": "issuer mismatch",
    "auth/metadata-issuer-mismatch": "issuer mismatch",
}


def test_every_required_scenario_is_run() -> None:
    assert {revision: len(set(scenarios)) for revision, scenarios in REQUIRED.items()} == COUNTS


@pytest.mark.parametrize(("revision", "scenario"), [(it, name) for it, names in REQUIRED.items() for name in names])
def test_scenario(revision: str, scenario: str, tmp_path: Path) -> None:
    driver = shlex.join([sys.executable, str(E2E / "protocol/conformance_driver.py")])
    suite = [
        "node",
        "-r",
        str(E2E / "rig/loopback.cjs"),
        str(CONFORMANCE_SUITE / "dist/index.js"),
        "client",
        "--command",
        driver,
    ]
    argv = [*suite, "--scenario", scenario, "--spec-version", revision]
    env = {**os.environ, "MCP_SIDECAR_BIN": str(BINARY)}
    run = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)

    # The status alone won't do: it is 0 for a scenario that was skipped.
    assert run.returncode == 0 and "OVERALL: PASSED" in run.stderr, run.stdout + run.stderr
    if scenario in REFUSALS:
        assert REFUSALS[scenario] in run.stderr, run.stderr
    else:
        assert "Client exited with code" not in run.stderr, run.stderr
