"""A tool takes three times its client's timeout. The model gets its result all the same, and it runs once.

The turns consist of waiting, so all the frameworks play theirs at once, and then all the applications.
"""

import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from clients.frameworks.model import Model
from clients.frameworks.runner import FRAMEWORKS, Framework
from clients.long_calls import ARGUMENTS, AWAITED, NEGLECTED, TIMEOUT_SECONDS, dawdle, journal, server_command
from clients.real.applications import Application
from clients.real.impatient import RESULTS_FILE, TIMEOUTS
from clients.real.turn import TURN_SECONDS, run_in_namespaces
from rig import Rig, serving
from servers.slow_server import report

# Each client's folder, and the results as its model was shown them.
Turns = dict[str, tuple[Path, Future[list[str]]]]


def play_at_once(root: Path, names: Sequence[str], play: Callable[[Path], list[str]]) -> Turns:
    """A turn that fails does so only in its own test."""
    for name in names:
        (root / name).mkdir()
    with ThreadPoolExecutor(len(names)) as pool:
        return {name: (root / name, pool.submit(play, root / name)) for name in names}


def play_framework(folder: Path) -> list[str]:
    class Dawdler(Model):
        def do_POST(self) -> None:
            dawdle(folder)
            super().do_POST()

    [framework] = [it for it in FRAMEWORKS if it.module == folder.name]
    command, *args = server_command(folder)
    servers = {"slow": {"command": command, "args": args, "detachAfter": "2s"}}
    sidecar = {"auth": {"keys": [{"key": "key-of-acme"}]}, "discoveryWait": "60s"}
    prompt = json.dumps([("slow__build", arguments) for arguments in ARGUMENTS])
    with closing(Rig(folder)) as rig, serving(Dawdler) as model_url:
        proxy = rig.proxy({"mcpServers": servers, "sidecar": sidecar})
        caller = {"key": "key-of-acme", "user": "ada", "thread": "plans"}
        [answer] = framework.run(
            model_url, [{"prompt": prompt, "url": proxy.url, "timeout": TIMEOUT_SECONDS, **caller}]
        )
    return list(answer["results"])


def play_application(folder: Path) -> list[str]:
    run_in_namespaces("clients.real.impatient", folder, TURN_SECONDS)
    return list(json.loads((folder / RESULTS_FILE).read_text()))


@pytest.fixture(scope="module")
def framework_turns(tmp_path_factory: pytest.TempPathFactory) -> Turns:
    return play_at_once(tmp_path_factory.mktemp("frameworks"), [it.module for it in FRAMEWORKS], play_framework)


@pytest.fixture(scope="module")
def application_turns(applications_can_run: None, tmp_path_factory: pytest.TempPathFactory) -> Turns:
    return play_at_once(tmp_path_factory.mktemp("applications"), [it.name for it in TIMEOUTS], play_application)


def gist(result: str) -> str:
    """The targets that a result reports, and then the proxy's codes in it."""
    built = [target for target in (AWAITED, NEGLECTED) if report(target) in result]
    return "+".join([*built, *re.findall(r"MCP_([A-Z_]+):", result)]) or result


def assert_each_ran_once_and_was_seen(folder: Path, results: list[str], hides_notices: bool) -> None:
    assert journal(folder) == [f"{event} {target}" for target in (AWAITED, NEGLECTED) for event in ("began", "ended")]

    def collected_late(target: str) -> str:
        return f"EARLIER_CALL {target}" if hides_notices else rf"{target}\+EARLIER_CALL"

    # Even the awaited build may end between two calls.
    awaited = f"(STILL_RUNNING )+({AWAITED}|{collected_late(AWAITED)})"
    assert re.fullmatch(f"{awaited} STILL_RUNNING {collected_late(NEGLECTED)}", " ".join(map(gist, results))), results


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda it: it.module)
def test_an_agent_gets_the_result_of_a_long_call(framework_turns: Turns, framework: Framework) -> None:
    folder, turn = framework_turns[framework.module]

    assert_each_ran_once_and_was_seen(folder, turn.result(), framework.hides_notices)


@pytest.mark.parametrize("application", TIMEOUTS, ids=lambda it: it.name)
def test_after_import_an_application_gets_the_result_of_a_long_call(
    application_turns: Turns, application: Application
) -> None:
    folder, turn = application_turns[application.name]

    assert_each_ran_once_and_was_seen(folder, turn.result(), hides_notices=True)
