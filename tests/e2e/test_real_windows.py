"""Real client applications in two projects share one background proxy after `import`, and none after `--undo`.

The applications are slow to start, so `real_clients/laptop.py` plays the story once and each test judges a part of it.
"""

import json
import pickle
import platform
import tomllib
from pathlib import Path
from typing import Any

import pytest

from real_clients.applications import ALL, Application
from real_clients.databases import OUTCOMES_FILE, QUERIES
from real_clients.story import DENIED_TOOL, PROJECTS, SERVER, STORY_FILE, Story, Visit
from real_clients.turn import run_in_namespaces, why_no_namespaces

STORY_SECONDS = 900

each_application = pytest.mark.parametrize("application", ALL, ids=lambda application: application.name)


@pytest.fixture(scope="module", autouse=True)
def applications_can_run() -> None:
    if platform.machine() != "x86_64":
        pytest.skip("the applications are installed for x86-64 only")
    if reason := why_no_namespaces():
        pytest.skip(f"real clients run only in a network namespace, and none can be made here: {reason}")


@pytest.fixture(scope="module")
def story(tmp_path_factory: pytest.TempPathFactory) -> Story:
    folder = tmp_path_factory.mktemp("laptop")
    assert run_in_namespaces("real_clients.laptop", folder, STORY_SECONDS) == 0, "the story was cut short"
    played: Story = pickle.loads((folder / STORY_FILE).read_bytes())
    return played


def assert_each_wrote_its_own_note(visit: Visit) -> None:
    for project, window in visit.windows.items():
        assert window.made == {f"{project}/note.txt": project}, window.seen.result


def server_entries(name: str, content: bytes) -> list[Any]:
    """The server's entries in a config of any of the applications."""
    config = tomllib.loads(content.decode()) if name.endswith(".toml") else json.loads(content)
    scopes = [config, *config.get("projects", {}).values()]
    tables = [scope.get(key, {}) for scope in scopes for key in ("mcpServers", "mcp_servers", "mcp")]
    return [table[SERVER] for table in tables if SERVER in table]


@each_application
def test_works_directly_before_the_import(story: Story, application: Application) -> None:
    visit = story.before[application.name]

    assert_each_wrote_its_own_note(visit)
    assert visit.status is None


def test_import_finds_every_config(story: Story) -> None:
    for name, content in story.configs_imported.items():
        entries = server_entries(name, content)
        assert entries, name
        assert all('"attach"' in json.dumps(entry) for entry in entries), name


@each_application
def test_each_window_writes_in_its_own_project_through_the_proxy(story: Story, application: Application) -> None:
    visit = story.imported[application.name]

    assert list(visit.windows) == PROJECTS
    assert_each_wrote_its_own_note(visit)
    assert visit.status
    folders = {window["pid"]: window["folder"] for window in visit.status["windows"]}
    served = [folders[session["window"]] for session in visit.status["sessions"] if session["window"]]
    assert sorted(served) == sorted(str(story.home / project) for project in PROJECTS)


def test_one_proxy_serves_every_application(story: Story) -> None:
    pids = [visit.status and visit.status["pid"] for visit in [*story.imported.values(), *story.denied.values()]]

    assert all(pids)
    assert len(set(pids)) == 1


@each_application
def test_the_model_is_offered_the_same_tools(story: Story, application: Application) -> None:
    directly = story.before[application.name].windows[PROJECTS[0]].seen.tools
    attached = story.imported[application.name].windows[PROJECTS[0]].seen.tools

    assert sorted(attached) == sorted(directly)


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


@each_application
def test_works_directly_after_the_undo(story: Story, application: Application) -> None:
    visit = story.undone[application.name]

    assert_each_wrote_its_own_note(visit)
    assert visit.status is None or not visit.status["windows"]


def test_stop_ends_the_proxy(story: Story) -> None:
    assert story.last_status is None


def test_codex_asks_for_approval_in_the_project_whose_database_is_writable(tmp_path: Path) -> None:
    assert run_in_namespaces("real_clients.databases", tmp_path, STORY_SECONDS) == 0, "the story was cut short"
    direct, imported = json.loads((tmp_path / OUTCOMES_FILE).read_text())

    for outcomes, is_attached in [(direct, False), (imported, True)]:
        assert [outcome["attached"] for outcome in outcomes.values()] == [is_attached] * len(QUERIES)
        assert outcomes["read-only"]["received"] == [QUERIES["read-only"]]
        assert outcomes["writable"]["received"] == []
        # With nobody to ask, Codex itself refuses the call. A refusal by the proxy would read otherwise.
        assert "interactive approval is unavailable" in outcomes["writable"]["told"]
