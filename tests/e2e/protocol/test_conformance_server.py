"""The official suite's server scenarios, through the proxy, with the server behind it in either era."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from rig import CONFORMANCE_SUITE, E2E, LEGACY, MODERN, ROOT, Rig, free_port, http, until

SERVER = ROOT / "target/debug/examples/conformance-server"

# docs/protocol.md says why each of these can't cross from a modern client to a legacy server.
CANNOT_CROSS = {
    "server-stateless",
    "input-required-result-basic-elicitation",
    "input-required-result-multiple-input-requests",
}

# Some scenarios pass on any error result, so what they are meant to reach is checked at the server.
REACHED_IN_BOTH = """test_simple_text test_image_content test_audio_content test_embedded_resource
    test_multiple_content_types test_error_handling test_tool_with_progress completion test://static-text
    test://static-binary test://template/123/data test_simple_prompt test_prompt_with_arguments
    test_prompt_with_embedded_resource test_prompt_with_image"""
REACHED = {
    LEGACY: """test_tool_with_logging test_sampling test_elicitation test_elicitation_sep1034_defaults
        test_elicitation_sep1330_enums test://watched-resource""",
    MODERN: """test_missing_capability test_streaming_elicitation test_logging_tool test_trigger_tool_change
        test_trigger_prompt_change test_input_required_result_elicitation test_input_required_result_sampling
        test_input_required_result_list_roots test_input_required_result_request_state
        test_input_required_result_multiple_inputs test_input_required_result_multi_round
        test_input_required_result_tampered_state test_input_required_result_capabilities
        test_input_required_result_prompt""",
}


def faults(results: Path, scenario: str) -> list[str]:
    [folder] = [it for it in results.iterdir() if re.fullmatch(rf"server-{scenario}-\d{{4}}-.*", it.name)]
    checks = json.loads((folder / "checks.json").read_text())
    assert checks, scenario
    return [f"{check['id']}: {check.get('errorMessage')}" for check in checks if check["status"] == "FAILURE"]


@pytest.mark.parametrize(
    ("revision", "server_era", "count"),
    [(LEGACY, "legacy", 30), (MODERN, "modern", 37), (LEGACY, "modern", 30), (MODERN, "legacy", 37)],
)
def test_the_required_scenarios_pass(rig: Rig, revision: str, server_era: str, count: int) -> None:
    url = f"http://127.0.0.1:{(port := free_port())}/mcp"
    rig.spawn("server", [SERVER, str(port)])
    until(lambda: http("GET", url)[0], "the server")
    proxy = rig.proxy({"mcpServers": {"server": {"url": url, "prefix": False, "protocol": server_era}}})

    results = rig.folder / "results"
    suite: list[str | Path] = [
        "node",
        "-r",
        E2E / "rig/loopback.cjs",
        CONFORMANCE_SUITE / "dist/index.js",
        "server",
        "--url",
        proxy.url,
    ]
    run = subprocess.run([*suite, "--requirements", revision, "-o", results], capture_output=True, timeout=600)

    required = yaml.safe_load((CONFORMANCE_SUITE / f"requirements/{revision}.yaml").read_text())["server"]
    failed = {scenario: found for scenario in required if (found := faults(results, scenario))}
    excused = CANNOT_CROSS if (revision, server_era) == (MODERN, "legacy") else set()
    assert (len(required), set(failed)) == (count, excused), json.dumps(failed, indent=1)
    assert all("capability" in fault.partition(":")[0] for fault in failed.get("server-stateless", []))
    assert (run.returncode == 0) == (not excused), run.stdout.decode()[-2000:]
    reached = set(re.findall(r"^reached (.+)$", (rig.folder / "server.log").read_text(), re.MULTILINE))
    assert set(f"{REACHED_IN_BOTH} {REACHED[revision]}".split()) <= reached
