"""The client that the conformance suite runs, as `conformance_driver.py URL`, in an empty folder.

It only gives commands to `mcp-sidecar`, which sends all that the suite's servers see.
"""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path
from typing import Any

BINARY = os.environ["MCP_SIDECAR_BIN"]
SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
REVISION = os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))

SERVER = "suite"
# The suite compares this name; nothing fetches it.
CLIENT_DOCUMENT = "https://conformance-test.local/client-metadata.json"
BROWSER = "curl --silent --location --noproxy '*'"
MAX_SIGN_INS = 3


def configure(url: str) -> None:
    server: dict[str, Any] = {"url": url, "prefix": False}
    if "client_id" in CONTEXT:
        server["oauth"] = {"clientId": CONTEXT["client_id"], "clientSecret": CONTEXT["client_secret"]}
    elif SCENARIO.startswith("auth/"):
        server["oauth"] = {"clientMetadataUrl": CLIENT_DOCUMENT}
    Path("proxy-config.json").write_text(json.dumps({"mcpServers": {SERVER: server}}))
    os.environ.update(MCP_SIDECAR_CONFIG="proxy-config.json", MCP_SIDECAR_STATE_DIR="state", BROWSER=BROWSER)


def at_terminal(argv: list[str]) -> subprocess.CompletedProcess[str]:
    """Runs a command and presses Enter at each question, so that the proxy fills in a form's defaults itself."""
    person, terminal = pty.openpty()
    os.write(person, b"\n" * 16)
    with subprocess.Popen(argv, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, text=True) as process:
        os.close(terminal)
        output = process.communicate()[0]
    # A terminal ends with EIO, not with an empty read.
    with contextlib.suppress(OSError), open(person, "rb", buffering=0) as screen:
        while shown := screen.read(4096):
            sys.stderr.buffer.write(shown)
    print(output, end="")
    return subprocess.CompletedProcess(argv, process.returncode, output)


def command(*arguments: str) -> Any:
    """The JSON that a command prints. Signs in and repeats it when the proxy says to."""
    argv = [BINARY, *arguments, "--json"]
    outcome = at_terminal(argv)
    for _ in range(MAX_SIGN_INS):
        if f"mcp-sidecar login {SERVER}" not in outcome.stdout:
            break
        subprocess.run([BINARY, "login", SERVER], check=True)
        outcome = at_terminal(argv)
    outcome.check_returncode()
    return json.loads(outcome.stdout)


def modern_request(method: str, **params: Any) -> Any:
    """The result of one request to `serve --stdio`, which has no headers for the proxy to copy."""
    terms = {"io.modelcontextprotocol/protocolVersion": REVISION, "io.modelcontextprotocol/clientCapabilities": {}}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": terms}})
    output = subprocess.check_output([BINARY, "serve", "--stdio"], input=f"{line}\n", text=True)
    print(output, end="")
    return json.loads(output)["result"]


def sample_call(tool: Any) -> Any:
    samples = {"string": "text", "number": 2}
    fields = tool["inputSchema"].get("properties", {})
    arguments = {name: samples[field["type"]] for name, field in fields.items() if field.get("type") in samples}
    return {"name": tool["name"], "arguments": arguments}


def main(url: str) -> None:
    configure(url)
    tools = [tool["definition"] for tool in command("tools")["tools"]]
    calls = CONTEXT.get("toolCalls") or [sample_call(tool) for tool in tools]
    if SCENARIO.startswith("http-"):
        # These servers speak both eras, so they are spoken to in the caller's, and `call` is a legacy caller.
        for call in calls:
            modern_request("tools/call", **call)
        for prompt in modern_request("prompts/list")["prompts"]:
            modern_request("prompts/get", name=prompt["name"])
        for resource in modern_request("resources/list")["resources"]:
            modern_request("resources/read", uri=resource["uri"])
    elif SCENARIO != "json-schema-ref-no-deref":  # Its server only lists.
        for call in calls:
            command("call", call["name"], json.dumps(call["arguments"]))


if __name__ == "__main__":
    main(sys.argv[1])
