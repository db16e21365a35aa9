"""After `import`, each real client's model and servers are given just what they were given before, but for `ALLOWED`.

`real/layers.py` has the entries, and `real/differential.py` plays the turns, once for each application.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pytest

from clients.real.applications import ALL, CLAUDE_CODE, CODEX, COPILOT_CLI, GEMINI_CLI, OPENCODE, Application
from clients.real.differential import DIRECT, PROJECT, SAVED, SCRIPT, TERMINALS, TURNS_FILE, UNLISTED, WORKTREE
from clients.real.layers import CALLED, IDLE, PASSWORD
from clients.real.model_apis import Json
from clients.real.turn import run_in_namespaces

PLAY_SECONDS = 600


@dataclass(frozen=True)
class Allowed:
    """At the paths that match, a value may differ or be missing. With `part`, only that part of its JSON may differ."""

    applications: list[Application]
    path: str
    reason: str
    part: str | None = None


ALLOWED = [
    # What the proxy changes.
    Allowed(ALL, "parent", "A server is the child of its window's shim."),
    Allowed(
        [OPENCODE],
        "handshake/capabilities/roots/listChanged",
        "The proxy tells a server when its roots change, even if the client would not.",
    ),
    # What differs between any two runs of an application, with or without the proxy.
    *(
        Allowed([CLAUDE_CODE], f"environment/CLAUDE_CODE_{name}", "It is new for each session.")
        for name in ("SESSION_ID", "LAUNCHED_BY_SESSION_IDS", "CHILD_NOTES_DIR", "MESSAGING_SOCKET", "MESSAGING_TOKEN")
    ),
    Allowed([CODEX], "environment/PATH", "Each process adds a temporary folder of its own.", r"codex-arg0\w+"),
    Allowed([CODEX], "results/*", "It tells the model how long a call took.", r"Wall time: [\d.]+"),
    Allowed([GEMINI_CLI], "tools/activate_skill/*", "This tool of its own lists its skills in any order."),
    Allowed([COPILOT_CLI], "environment/COPILOT_AGENT_SESSION_ID", "It is new for each session."),
    Allowed([OPENCODE], "environment/OPENCODE_PID", "It is new for each process."),
    Allowed([OPENCODE], "environment/npm_config_user_agent", "Only a run that tries to install plugins sets it."),
]
# A project gives this entry only new arguments, which Codex would hand to the shim in place of `attach`.
LEFT_UNWRAPPED = {CODEX: ["logs"]}

pytestmark = pytest.mark.usefixtures("applications_can_run")
each_folder = pytest.mark.parametrize("folder", [terminal.folder for terminal in TERMINALS])
each_stage = pytest.mark.parametrize("stage", [UNLISTED, SAVED])


@pytest.fixture(scope="module", params=ALL, ids=lambda application: application.name)
def application(request: pytest.FixtureRequest) -> Any:
    return request.param


@pytest.fixture(scope="module")
def turns(application: Application, tmp_path_factory: pytest.TempPathFactory) -> Any:
    """By stage, and then by folder."""
    folder = tmp_path_factory.mktemp("turns") / application.name
    folder.mkdir()
    run_in_namespaces("clients.real.differential", folder, PLAY_SECONDS)
    return json.loads((folder / TURNS_FILE).read_text())


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every value by its path. A list or an object counts as one too, so that an empty one can't be overlooked."""
    if isinstance(value, dict | list):
        yield path, type(value).__name__
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{path}/{key}".removeprefix("/"))
    else:
        yield path, json.dumps(value)


def comparable(given: Json, application: Application) -> dict[str, str]:
    values = dict(leaves(given))
    for allowed in (it for it in ALLOWED if application in it.applications):
        for path in [path for path in values if fnmatchcase(path, allowed.path)]:
            if allowed.part:
                values[path] = re.sub(allowed.part, "…", values[path])
            else:
                del values[path]
    return values


def test_the_direct_turns_cover_what_is_to_be_compared(application: Application, turns: Json) -> None:
    [project], [worktree] = (turns[DIRECT][terminal.folder]["servers"]["db"] for terminal in (PROJECT, WORKTREE))
    assert project["environment"]["DATABASE"] == "scratch"
    assert worktree["environment"]["DATABASE"] == ("scratch" if application == CLAUDE_CODE else "production")
    assert PASSWORD in project["arguments"]
    assert "$" in project["environment"]["PASSWORD"]
    assert "--verbose" in turns[DIRECT][PROJECT.folder]["servers"]["logs"][0]["arguments"]

    for terminal in TERMINALS:
        model, servers = (turns[DIRECT][terminal.folder][key] for key in ("model", "servers"))
        assert all(f"this is {name} in" in str(model["instructions"]) for name in [*CALLED, IDLE])
        assert f"Asks db in {terminal.folder} on" in str(model["tools"])
        assert all(f"{server} in" in result for (server, _), result in zip(SCRIPT, model["results"], strict=True))
        assert servers["db"][0]["umask"] == f"{terminal.umask:03o}"
        is_modern = servers["docs"][0]["handshake"] is None
        assert is_modern == (application not in (GEMINI_CLI, OPENCODE))


@each_stage
@each_folder
def test_the_model_is_given_the_same(application: Application, turns: Json, folder: str, stage: str) -> None:
    before, after = (turns[it][folder]["model"] for it in (DIRECT, stage))

    assert comparable(after, application) == comparable(before, application)


@each_stage
@each_folder
def test_each_server_is_given_the_same(application: Application, turns: Json, folder: str, stage: str) -> None:
    for name in CALLED:
        # One process each: a server that was started to be listed also takes the calls.
        [before], [after] = (turns[it][folder]["servers"][name] for it in (DIRECT, stage))

        assert comparable(after, application) == comparable(before, application), name


@each_stage
@each_folder
def test_each_server_runs_under_a_shim(application: Application, turns: Json, folder: str, stage: str) -> None:
    for name in CALLED:
        [server] = turns[stage][folder]["servers"][name]

        assert (" attach " in server["parent"]) == (name not in LEFT_UNWRAPPED.get(application, [])), name


@each_folder
def test_with_saved_lists_only_a_call_starts_a_server(application: Application, turns: Json, folder: str) -> None:
    assert IDLE in turns[UNLISTED][folder]["servers"]

    assert turns[SAVED][folder]["running_at_first_offer"] == LEFT_UNWRAPPED.get(application, [])
    assert IDLE not in turns[SAVED][folder]["servers"]
