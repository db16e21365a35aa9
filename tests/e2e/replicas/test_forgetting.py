"""A user is forgotten while the replica that runs their call is frozen."""

import signal

from load.backends import stdio_entry
from load.client import Caller
from rig import Rig, until
from rig.postgres import running_postgres
from soak.probes import Probe
from soak.traffic import Call


def test_a_replica_that_wakes_stores_no_result_for_a_forgotten_user(rig: Rig) -> None:
    journal = rig.folder / "journal"
    entry = stdio_entry("s", "legacy", f"--journal={journal}") | {"isolation": "user"}
    config = {"mcpServers": {"s": entry}, "sidecar": {"stateName": "shop"}}
    with running_postgres(rig) as database:
        a, b = (rig.proxy(config, {"MCP_SIDECAR_STORE": database.url}, name) for name in "ab")
        probe = Probe(b, Call("hers", "s", "s__tool0"), Caller("ann"), is_keyed=True, seconds=1)
        until(lambda: journal.exists() and "hers" in journal.read_text(), "the call to begin")
        b.process.send_signal(signal.SIGSTOP)
        try:
            a.admin("DELETE", "/users/ann")
        finally:
            b.process.send_signal(signal.SIGCONT)
        probe.finish()
        b.process.terminate()
        assert b.process.wait(60) == 0

        assert not database.query("SELECT owner FROM mcp_sidecar_calls WHERE length(result) > 0")
