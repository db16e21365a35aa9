"""Plays a user of Codex whose database is read-only in one project and writable in another, before and after `import`.

This runs in namespaces of its own, and leaves what came of each query for the test to judge.
"""

import json
import sys
from pathlib import Path
from threading import Event

from clients.real import database_server
from clients.real.applications import CODEX, Setting
from clients.real.database_server import QUERIES_FILE, READ_ONLY_FILE
from clients.real.laptop import STEP_SECONDS, Laptop, replace_tmp
from clients.real.model import Model, serving
from clients.real.model_apis import Call, Json
from clients.real.turn import enter_namespaces
from rig import Rig

SERVER = "db"
# The read-only project comes first, so that its list is the one that the proxy has saved.
QUERIES = {"read-only": "SELECT * FROM orders", "writable": "DELETE FROM orders"}
OUTCOMES_FILE = "outcomes.json"


def set_up(laptop: Laptop, model_url: str) -> None:
    projects = [laptop.home / project for project in QUERIES]
    for project in projects:
        project.mkdir(parents=True)
    (projects[0] / READ_ONLY_FILE).touch()
    server = [sys.executable, database_server.__file__]
    setting = Setting(laptop.home, model_url, projects, server, patient=True, name=SERVER, approved=False)
    laptop.launches = {CODEX: CODEX.prepare(setting)}


def query(laptop: Laptop, project: str) -> Json:
    """What the model was told, what the project's server received, and whether the window used the proxy."""
    received, may_end = laptop.home / project / QUERIES_FILE, Event()
    received.write_text("")
    laptop.model = Model([Call(CODEX.tool_name("sql", SERVER), {"query": QUERIES[project]})], may_end=may_end)
    process = laptop.open_window(CODEX, project)
    is_attached = bool((laptop.status() or {}).get("windows"))
    may_end.set()
    assert process.wait(STEP_SECONDS) == 0, "codex failed"
    return {"told": laptop.model.seen.result, "received": received.read_text().splitlines(), "attached": is_attached}


def main(folder: Path, outer_network: str) -> None:
    enter_namespaces(outer_network)
    replace_tmp(folder)
    laptop = Laptop(Rig(folder), folder / "home")
    with serving(laptop.answer) as model_url:
        set_up(laptop, model_url)
        direct = {project: query(laptop, project) for project in QUERIES}
        laptop.run("import", "--yes")
        imported = {project: query(laptop, project) for project in QUERIES}
    (folder / OUTCOMES_FILE).write_text(json.dumps([direct, imported]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
