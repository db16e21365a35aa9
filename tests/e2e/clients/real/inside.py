"""What runs in a turn's namespaces: the model, the proxy and the application. `Turn.play` starts it."""

import json
import pickle
import sys
from pathlib import Path

from clients.real.applications import Setting
from clients.real.model import Model, Seen, serving
from clients.real.model_apis import Call
from clients.real.turn import SEEN_FILE, SYSTEM_PATH, TURN_FILE, TURN_SECONDS, Turn, enter_namespaces, project
from rig import BINARY, Rig, http, until

URL = "http://127.0.0.1:7300/mcp"


def provide_proxy(rig: Rig, turn: Turn) -> str | list[str]:
    """The URL of a running proxy, or the command line with which the application starts one."""
    config = rig.folder / "proxy.json"
    # The wait outlasts the turn, so its end can't be what lets a list through.
    sidecar = {"discoveryWait": TURN_SECONDS, **turn.sidecar}
    config.write_text(json.dumps({"mcpServers": turn.servers, "sidecar": sidecar}))
    files = ["--config", str(config), "--state-dir", str(rig.folder / "state")]
    if not turn.first_launch:
        assert rig.spawn("listing", [BINARY, "tools", *files]).wait() == 0, "a server could not be listed"
    if turn.transport == "stdio":
        return [str(BINARY), "serve", "--stdio", *files]

    # `Rig.proxy` would wait for `/readyz`, and so for a slow server. The default ports are free in this network.
    proxy = rig.spawn("proxy", [BINARY, "serve", *files])
    until(lambda: proxy.poll() is not None or http("GET", URL)[0], "the proxy to listen")
    assert proxy.poll() is None, "the proxy exited"
    return URL


def play(rig: Rig, turn: Turn) -> Seen:
    cwd, temporary = project(turn.folder), turn.folder / "tmp"
    home = cwd.parent
    temporary.mkdir()
    model = Model([Call(turn.application.prefix + tool, arguments) for tool, arguments in turn.script])
    with serving(model.answer) as model_url:
        setting = Setting(home, model_url, [cwd], provide_proxy(rig, turn), patient=not turn.first_launch)
        launch = turn.application.prepare(setting)
        env = {"HOME": str(home), "PATH": SYSTEM_PATH, "TMPDIR": str(temporary), **launch.env}
        # Less than the whole turn's time, so that a hang is reported with the logs.
        status = rig.spawn("application", launch.argv, cwd=cwd, env=env).wait(TURN_SECONDS / 2)
    assert status == 0, f"the application exited with {status}"
    return model.seen


def main(folder: Path, outer_network: str) -> None:
    enter_namespaces(outer_network)
    turn: Turn = pickle.loads((folder / TURN_FILE).read_bytes())
    (folder / SEEN_FILE).write_bytes(pickle.dumps(play(Rig(folder), turn)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
