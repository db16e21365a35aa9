"""Callers who each keep a count in a session of their own, and the check of what they heard against the journal."""

import time
from collections import Counter
from dataclasses import dataclass, field

from remote.replicas import Run
from rig import Proxy
from soak.counting import Step
from soak.resets import Story
from soak.traffic import RESET, Call

SERVER = "counting"


@dataclass
class Caller:
    proxy: Proxy
    thread: str
    user: str = "regular"
    steps: list[Step] = field(default_factory=list)

    def count(self) -> Step:
        call = Call(f"{self.thread}-{len(self.steps)}", SERVER, "count")
        step = Step(call, is_guarded=False, began=time.monotonic())
        scope = {"X-Mcp-User": self.user, "X-Mcp-Thread": self.thread}
        reply = self.proxy.call(f"{SERVER}__count", {"id": call.nonce}, headers=scope)
        step.ended = time.monotonic()
        assert "result" in reply, reply
        meta, text = reply["result"].get("_meta", {}), reply["result"]["content"][0]["text"]
        step.has_notice = RESET in meta.get("mcp-sidecar/notices", [])
        if failure := meta.get("mcp-sidecar/error"):
            # One write, so that the lines of two threads can't mix.
            print(f"{call.nonce}: {text}\n", end="")
            step.source, step.went_down = failure["code"], "The session is gone" in text
        else:
            step.count = int(text)
        call.outcomes.append(failure["outcome"] if failure else "ok")
        self.steps.append(step)
        return step


def audit(callers: list[Caller], runs: list[Run]) -> Counter[str]:
    """Returns how often a count restarted, by what had warned its caller."""
    times = Counter(run.id for run in runs)
    assert not [id for id in times if times[id] > 1], "calls ran twice"
    calls = [step.call for caller in callers for step in caller.steps]
    assert not [it for it in calls if it.outcomes == ["not_sent"] and times[it.nonce]], "unsent calls ran"
    assert not [it for it in calls if it.outcomes == ["ok"] and not times[it.nonce]], "successful calls never ran"

    sessions = {run.id: run.session for run in runs}
    restarts: Counter[str] = Counter()
    for caller in callers:
        story = Story(caller.steps, [sessions.get(step.call.nonce) for step in caller.steps], outages=())
        restarts += story.check_no_silent_restart()
        story.check_no_false_alarm()
    return restarts
