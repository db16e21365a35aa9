"""Real client applications in two projects share one background proxy after `import`, which can be undone.

The applications are slow to start, so `real/laptop.py` plays the story once and each test judges a part of it.
`test_differential.py` compares a window with what it was before the import.
"""

import json
import pickle
import tomllib
from pathlib import Path
from typing import Any

import pytest

from clients.real.applications import ALL, Application
from clients.real.databases import OUTCOMES_FILE, QUERIES
from clients.real.story import DENIED_TOOL, PROJECTS, SERVER, STORY_FILE, Story
from clients.real.turn import run_in_namespaces

STORY_SECONDS = 900

pytestmark = pytest.mark.usefixtures("applications_can_run")
each_application = pytest.mark.parametrize("application", ALL, ids=lambda application: application.name)


@pytest.fixture(scope="module")
def story(tmp_path_factory: pytest.TempPathFactory) -> Story:
    folder = tmp_path_factory.mktemp("laptop")
    run_in_namespaces("clients.real.laptop", folder, STORY_SECONDS)
    played: Story = pickle.loads((folder / STORY_FILE).read_bytes())
    return played


def server_entries(name: str, content: bytes) -> list[Any]:
    """The server's entries in a config of any of the applications."""
    config = tomllib.loads(content.decode()) if name.endswith(".toml") else json.loads(content)
    scopes = [config, *config.get("projects", {}).values()]
    tables = [scope.get(key, {}) for scope in scopes for key in ("mcpServers", "mcp_servers", "mcp")]
    return [table[SERVER] for table in tables if SERVER in table]


def test_import_finds_every_config(story: Story) -> None:
    for name, content in story.configs_imported.items():
        entries = server_entries(name, content)
        assert entries, name
        assert all('"attach"' in json.dumps(entry) for entry in entries), name


@each_application
def test_each_window_writes_in_its_own_project_through_the_proxy(story: Story, application: Application) -> None:
    visit = story.imported[application.name]

    assert list(visit.windows) == PROJECTS
    for project, window in visit.windows.items():
        assert window.made == {f"{project}/note.txt": project}, window.seen.result
    assert visit.status
    folders = {window["pid"]: window["folder"] for window in visit.status["windows"]}
    served = [folders[session["window"]] for session in visit.status["sessions"] if session["window"]]
    assert sorted(served) == sorted(str(story.home / project) for project in PROJECTS)


def test_one_proxy_serves_every_application(story: Story) -> None:
    pids = [visit.status and visit.status["pid"] for visit in [*story.imported.values(), *story.denied.values()]]

    assert all(pids)
    assert len(set(pids)) == 1


@each_application
def test_a_deny_rule_still_holds(story: Story, application: Application) -> None:
    visit = story.denied[application.name]
    window = visit.windows[PROJECTS[0]]

    # The application had the server's tools from the proxy, so only its rule can have stopped the call.
    assert visit.status and visit.status["windows"]
    assert application.tool_name("write_file", SERVER) in window.seen.tools
    assert window.made == {}
    assert DENIED_TOOL in window.seen.result


def test_undo_restores_an_untouched_config_byte_for_byte(story: Story) -> None:
    untouched = [name for name, content in story.configs_used.items() if content == story.configs_imported[name]]

    assert untouched
    for name in untouched:
        assert story.configs_undone[name] == story.configs_before[name], name


def test_undo_restores_the_entries_of_every_config(story: Story) -> None:
    for name, content in story.configs_before.items():
        assert server_entries(name, story.configs_undone[name]) == server_entries(name, content), name


def test_stop_ends_the_proxy(story: Story) -> None:
    assert story.last_status is None


def test_codex_asks_for_approval_in_the_project_whose_database_is_writable(tmp_path: Path) -> None:
    run_in_namespaces("clients.real.databases", tmp_path, STORY_SECONDS)
    direct, imported = json.loads((tmp_path / OUTCOMES_FILE).read_text())

    for outcomes, is_attached in [(direct, False), (imported, True)]:
        assert [outcome["attached"] for outcome in outcomes.values()] == [is_attached] * len(QUERIES)
        assert outcomes["read-only"]["received"] == [QUERIES["read-only"]]
        assert outcomes["writable"]["received"] == []
        # With nobody to ask, Codex itself refuses the call. A refusal by the proxy would read otherwise.
        assert "interactive approval is unavailable" in outcomes["writable"]["told"]
