"""Plays a user who imports every application's server, works in two projects, and undoes the import.

This runs in namespaces of its own, and leaves a `Story` of what happened for the tests to judge.
"""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from clients.real.applications import ALL, NODE, Application, Launch, Setting
from clients.real.model import Model, serving
from clients.real.model_apis import Api, Call, Json
from clients.real.story import DENIED_TOOL, PROJECTS, SERVER, STORY_FILE, Story, Visit, Window
from clients.real.turn import SYSTEM_PATH, enter_namespaces
from rig import BINARY, E2E, TOOLS, Rig, until

FILESYSTEM_SERVER = E2E / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
# `import` learns of the projects, and so of the files in them, from the list in `.claude.json`.
CONFIGS = [
    ".claude.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".copilot/mcp-config.json",
    f"{PROJECTS[0]}/.mcp.json",
    *(f"{project}/opencode.json" for project in PROJECTS),
]
STEP_SECONDS = 120


@dataclass
class Laptop:
    """One user's home folder, with every application set up in it."""

    rig: Rig
    home: Path
    launches: dict[Application, Launch] = field(default_factory=dict)
    model: Model = field(init=False)

    @property
    def env(self) -> dict[str, str]:
        return {"HOME": str(self.home), "PATH": f"{self.home}/bin:{SYSTEM_PATH}", "TMPDIR": f"{self.rig.folder}/tmp"}

    def answer(self, api: Api, request: Json) -> str:
        """The configs name one URL for the model, so the newest window's model answers there."""
        return self.model.answer(api, request)

    def set_up(self, model_url: str) -> None:
        projects = [self.home / project for project in PROJECTS]
        for project in projects:
            project.mkdir(parents=True)
        server = [str(NODE), str(FILESYSTEM_SERVER), "."]
        setting = Setting(self.home, model_url, projects, server, patient=True, name=SERVER, denied=DENIED_TOOL)
        self.launches = {application: application.prepare(setting) for application in ALL}

    def run(self, *arguments: str) -> None:
        process = self.rig.spawn("commands", [BINARY, *arguments], cwd=self.home, env=self.env)
        assert process.wait(STEP_SECONDS) == 0, f"{arguments} failed"

    def status(self) -> Json | None:
        """The background proxy's status, if one is running."""
        argv = [str(BINARY), "status", "--json"]
        ended = subprocess.run(argv, cwd=self.home, env=self.env, capture_output=True, text=True, timeout=STEP_SECONDS)
        if "No background proxy is running" in ended.stderr:
            return None
        assert ended.returncode == 0, ended.stderr
        status: Json = json.loads(ended.stdout)
        return status

    def configs(self) -> dict[str, bytes]:
        return {name: (self.home / name).read_bytes() for name in CONFIGS}

    def visit(self, application: Application, calls: dict[str, Call], insists: bool = False) -> Visit:
        """Opens a window in each project for its call, and takes the status while all of them are open."""
        may_end = Event()
        windows, processes = {}, []
        for project, call in calls.items():
            self.model = Model([Call(application.tool_name(call.tool, SERVER), call.arguments)], insists, may_end)
            processes.append(self.open_window(application, project))
            windows[project] = Window(self.model.seen, self.take(call.arguments["path"]))
        status = self.status()
        may_end.set()
        for process in processes:
            assert process.wait(STEP_SECONDS) == 0, f"{application.name} failed"
        until(lambda: not (self.status() or {}).get("windows"), "the proxy to see the windows close")
        return Visit(windows, status)

    def open_window(self, application: Application, project: str) -> subprocess.Popen[bytes]:
        """Returns once the model has the result of its call."""
        launch = self.launches[application]
        process = self.rig.spawn(application.name, launch.argv, cwd=self.home / project, env=self.env | launch.env)
        until(lambda: self.model.seen.result or process.poll() is not None, application.name, STEP_SECONDS)
        assert self.model.seen.result, f"{application.name} ended with no result; it offered {self.model.seen.tools}"
        return process

    def take(self, name: str) -> dict[str, str | None]:
        """Finds and removes all that has this name, so that each call is judged by what it alone made."""
        found: dict[str, str | None] = {}
        # Running applications make and remove folders. `rglob` fails if one goes as it is read; `os.walk` doesn't.
        paths = [Path(folder, name) for folder, folders, files in os.walk(self.home) if name in folders + files]
        for path in paths:
            place = str(path.relative_to(self.home))
            if path.is_file():
                found[place] = path.read_text()
                path.unlink()
            else:
                found[place] = None
                path.rmdir()
        return found

    def write_notes(self) -> dict[str, Visit]:
        # The path is relative, so the file lands wherever the server is working.
        calls = {project: Call("write_file", {"path": "note.txt", "content": project}) for project in PROJECTS}
        return {application.name: self.visit(application, calls) for application in ALL}

    def try_denied_tool(self) -> dict[str, Visit]:
        calls = {PROJECTS[0]: Call(DENIED_TOOL, {"path": "forbidden"})}
        return {application.name: self.visit(application, calls, insists=True) for application in ALL}


def play(laptop: Laptop) -> Story:
    configs_before = laptop.configs()

    laptop.run("import", "--yes")
    configs_imported = laptop.configs()
    imported = laptop.write_notes()
    denied = laptop.try_denied_tool()
    configs_used = laptop.configs()

    laptop.run("import", "--undo", "--yes")
    configs_undone = laptop.configs()

    laptop.run("stop")
    return Story(
        home=laptop.home,
        imported=imported,
        denied=denied,
        configs_before=configs_before,
        configs_imported=configs_imported,
        configs_used=configs_used,
        configs_undone=configs_undone,
        last_status=laptop.status(),
    )


def replace_tmp(folder: Path) -> None:
    """Gives this mount namespace its own `/tmp`, which keeps only what the test needs from the real one.

    The proxy's socket is in `/tmp`. A variable can move it, but some applications don't pass variables on.
    """
    own = folder / "tmp"
    own.mkdir()
    needed = [path.resolve() for path in (folder, BINARY, E2E, TOOLS, Path(sys.base_prefix))]
    for name in {path.parts[2] for path in needed if path.is_relative_to("/tmp")}:
        kept = Path("/tmp", name)
        if kept.is_dir():
            (own / name).mkdir()
        else:
            (own / name).touch()
        subprocess.run(["mount", "--rbind", kept, own / name], check=True)
    subprocess.run(["mount", "--rbind", own, "/tmp"], check=True)


def main(folder: Path, outer_network: str) -> None:
    enter_namespaces(outer_network)
    replace_tmp(folder)
    laptop = Laptop(Rig(folder), folder / "home")
    with serving(laptop.answer) as model_url:
        laptop.set_up(model_url)
        try:
            (folder / STORY_FILE).write_bytes(pickle.dumps(play(laptop)))
        finally:
            laptop.rig.spawn("proxy", [BINARY, "logs"], env=laptop.env).wait(STEP_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
