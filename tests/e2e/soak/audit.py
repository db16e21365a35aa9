"""Holds what the clients heard against the servers' journal and the proxy's metrics."""

from collections import Counter, defaultdict
from pathlib import Path

from .stage import SERVERS, Servers, Stage
from .traffic import AWAITED_TOOL, Record

ANSWERED = {"ok", "tool_error", "rpc_error"}
REFUSED = {"not_sent", "disabled", "no_session"}
OUTCOMES = [*sorted(ANSWERED), "not_sent", "unknown", "cancelled"]


def check_journal(journal: Path, servers: Servers, record: Record) -> Counter[str]:
    """Returns the runs by nonce."""
    runs: Counter[str] = Counter()
    scopes: defaultdict[str, set[str]] = defaultdict(set)
    for nonce, server, session, scope in (line.split() for line in journal.read_text().splitlines()):
        if nonce == "probe":
            continue
        runs[nonce] += 1
        assert server == record.calls[nonce].server, f"{record.calls[nonce]} ran on {server}"
        isolation = servers[server].isolation
        if session != "-" and isolation != "shared":
            scopes[session].add(scope.partition("/")[0] if isolation == "user" else scope)

    calls = record.calls.values()
    assert not [call for call in calls if not call.outcomes], "calls never ended"
    assert not [call for call in calls if runs[call.nonce] > 1], "calls ran twice"
    assert not [call for call in calls if runs[call.nonce] and REFUSED.issuperset(call.outcomes)], "unsent calls ran"
    assert not [call for call in calls if not runs[call.nonce] and ANSWERED & {*call.outcomes}], "replies were made up"
    assert not [shared for shared in scopes.values() if len(shared) > 1], "scopes shared a session"
    return runs


def check_metrics(stage: Stage, record: Record) -> None:
    def metric(name: str, **labels: str) -> float:
        return stage.proxy.metric(f"mcp_sidecar_{name}", **labels)

    for server in SERVERS:
        counted = {it: metric("tool_calls_total", server=server, tool=AWAITED_TOOL, outcome=it) for it in OUTCOMES}
        surplus = {it: counted[it] - record.heard[server, AWAITED_TOOL, it] for it in OUTCOMES}
        # A keyed call that outlasts its caller's wait is counted by how it ends.
        ended_later = -surplus.pop("unknown")
        assert 0 <= ended_later <= record.outlasted[server, AWAITED_TOOL], server
        # While a server has no list, the calls that it refuses are counted under no tool.
        unnamed = metric("tool_calls_total", server=server, tool="", outcome="not_sent")
        assert 0 <= ended_later - sum(surplus.values()) <= unnamed, server
        del surplus["not_sent"]
        assert min(surplus.values()) >= 0 and sum(surplus.values()) <= ended_later, server
        assert metric("tool_call_duration_seconds_count", server=server) == metric("tool_calls_total", server=server)
        # More only if some were evicted while they opened.
        assert metric("evictions_total", server=server) >= metric("connects_total", server=server, result="ok")

    # A client that hangs up can't know whether its request was read.
    answered, sent = record.heard.total(), sum(len(call.outcomes) for call in record.calls.values())
    ended = metric("tool_calls_total") + metric("rejected_requests_total", reason="unknown_tool")
    assert answered <= ended <= sent
    for name, server_kind in SERVERS.items():
        assert server_kind.holds_state or not metric("session_resets_total", server=name), name
    assert metric("session_resets_total") >= 1
    assert metric("timeouts_total", phase="queue") >= 1
    for reason in ("capacity", "idle", "disconnected", "config", "requested"):
        assert metric("evictions_total", reason=reason) >= 1, reason
