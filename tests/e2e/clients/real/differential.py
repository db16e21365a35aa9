"""Has one application play the same turn in a project and in its git worktree, before and after `import`.

This runs in namespaces of its own, and leaves what the model and the servers were given for the tests to compare.
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.real.applications import ALL, Application
from clients.real.laptop import STEP_SECONDS, Laptop, replace_tmp
from clients.real.layers import CALLED, DIALECTS, PASSWORD, SET, configure
from clients.real.model import Model, serving
from clients.real.model_apis import Api, Call, Json
from clients.real.turn import enter_namespaces
from clients.real.witness_server import INSTRUCTIONS_BEGIN
from clients.windows.processes import memory_of_descendants
from rig import BINARY, Rig, until

TURNS_FILE = "turns.json"
DIRECT, UNLISTED, SAVED = "direct", "no-saved-lists", "saved-lists"
SCRIPT = [*((server, "query") for server in CALLED), *((s, t) for s in ("db", "docs") for t in ("fail", "refuse"))]


@dataclass(frozen=True)
class Terminal:
    """No two are alike, so a server that inherits from whichever window started the proxy is found out."""

    folder: str
    umask: int
    open_files: int
    niceness: int

    def enter(self) -> None:
        os.umask(self.umask)
        os.nice(self.niceness)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self.open_files, self.open_files * 2))


PROJECT, WORKTREE = Terminal("shop", 0o077, 900, 0), Terminal("shop-fix", 0o002, 1000, 1)
TERMINALS = [WORKTREE, PROJECT]


@dataclass
class Comparison:
    laptop: Laptop
    application: Application
    journal: Path
    # What there was when the model was first offered tools.
    offer: Json | None = None

    def answer(self, api: Api, request: Json) -> str:
        if self.offer is None and any(api.tools(request)):
            self.offer = {"request": request, "running": sorted(self.servers())}
        return self.laptop.answer(api, request)

    def servers(self) -> dict[str, list[Json]]:
        """What each process of each server has written down."""
        found: dict[str, list[Json]] = {}
        for path in self.journal.glob("*.json"):
            found.setdefault(path.name.partition(".")[0], []).append(json.loads(path.read_text()))
        return found

    def has_live_server(self) -> bool:
        return any(any(self.journal.glob(f"*.{pid}.json")) for pid in memory_of_descendants())

    def set_up(self, model_url: str) -> None:
        home, project = self.laptop.home, self.laptop.home / PROJECT.folder
        project.mkdir(parents=True)
        # A file under git gets the bare command.
        (home / "bin").mkdir()
        (home / "bin/mcp-sidecar").symlink_to(BINARY)
        self.git("init", "--initial-branch", "main")
        self.git("commit", "--allow-empty", "--message", "Begin")
        # The worktree's branch is older than the project's config, so it has the user-wide entries.
        self.git("worktree", "add", f"../{WORKTREE.folder}")
        self.laptop.launches[self.application] = configure(self.application, home, project, self.journal, model_url)
        self.git("add", ".")
        self.git("commit", "--message", "Configure the servers")

    def git(self, *arguments: str) -> None:
        argv = ["git", "-c", "user.name=Tester", "-c", "user.email=tester@example.invalid", *arguments]
        subprocess.run(argv, cwd=self.laptop.home / PROJECT.folder, env=self.laptop.env, check=True)

    def turn(self, terminal: Terminal) -> Json:
        laptop, name = self.laptop, self.application.name
        launch = laptop.launches[self.application]
        shutil.rmtree(self.journal, ignore_errors=True)
        self.journal.mkdir()
        self.offer = None
        calls = [Call(self.application.tool_name(tool, server), {"query": PASSWORD}) for server, tool in SCRIPT]
        laptop.model = Model(calls)
        env = laptop.env | launch.env | {SET: f"{terminal.folder}-$1"}
        cwd = laptop.home / terminal.folder
        process = laptop.rig.spawn(name, launch.argv, cwd=cwd, env=env, preexec_fn=terminal.enter)
        assert process.wait(STEP_SECONDS) == 0, f"{name} failed"
        until(lambda: not (laptop.status() or {}).get("windows"), "the proxy to see the window close")
        until(lambda: not self.has_live_server(), "the window's servers to end")
        assert self.offer, f"{name} offered no tools"
        request = self.offer["request"]
        return {
            "model": {
                "tools": definitions(request["tools"]),
                "instructions": sorted(passages(request, INSTRUCTIONS_BEGIN)),
                "results": laptop.model.seen.results,
            },
            "servers": self.servers(),
            "running_at_first_offer": self.offer["running"],
        }

    def play(self) -> Json:
        turns = {DIRECT: {terminal.folder: self.turn(terminal) for terminal in TERMINALS}}
        self.laptop.run("import", "--yes")
        self.laptop.run("import", "--yes", f"{PROJECT.folder}/{DIALECTS[self.application].project_file}")
        for stage in (UNLISTED, SAVED):
            turns[stage] = {terminal.folder: self.turn(terminal) for terminal in TERMINALS}
        return turns


def definitions(tools: list[Json]) -> Json:
    """Whole, and by name, since the order of servers depends on which connects first."""
    flat = [member for tool in tools for member in tool.get("functionDeclarations", [tool])]
    return {tool.get("function", tool).get("name") or tool["type"]: tool for tool in flat}


def passages(value: Any, phrase: str) -> Iterator[str]:
    """Each line with the phrase, between the two that frame it, wherever in its request an application has put it.

    What lies further out depends on the date, and on the order of the servers, which may change from run to run.
    """
    if isinstance(value, str):
        yield from re.findall(rf"^(?:.+\n)?.*{re.escape(phrase)}.*(?:\n.+)?", value, re.MULTILINE)
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from passages(member, phrase)


def main(folder: Path, outer_network: str) -> None:
    """The folder has the application's name."""
    enter_namespaces(outer_network)
    replace_tmp(folder)
    [application] = [it for it in ALL if it.name == folder.name]
    laptop = Laptop(Rig(folder), folder / "home")
    comparison = Comparison(laptop, application, folder / "journal")
    with serving(comparison.answer) as model_url:
        comparison.set_up(model_url)
        try:
            (folder / TURNS_FILE).write_text(json.dumps(comparison.play(), indent=1))
        finally:
            laptop.rig.spawn("proxy", [BINARY, "logs"], env=laptop.env).wait(STEP_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
