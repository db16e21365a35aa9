"""Plays a user who has given a slow server a short timeout in an application's config, and then imports it.

This runs in namespaces of its own, and leaves the results that the model was shown for the test to judge.
"""

import json
import sys
from pathlib import Path

from clients.long_calls import ARGUMENTS, TIMEOUT_SECONDS, dawdle, server_command
from clients.real.applications import CLAUDE_CODE, CODEX, Setting
from clients.real.laptop import STEP_SECONDS, Laptop, replace_tmp
from clients.real.layers import DIALECTS, add
from clients.real.model import Model, serving
from clients.real.model_apis import Api, Call, Json
from clients.real.turn import enter_namespaces, project
from rig import Rig

SERVER = "slow"
TIMEOUTS = {CLAUDE_CODE: {"timeout": TIMEOUT_SECONDS * 1000}, CODEX: {"tool_timeout_sec": TIMEOUT_SECONDS}}
RESULTS_FILE = "results.json"


def main(folder: Path, outer_network: str) -> None:
    """The folder has the application's name."""
    enter_namespaces(outer_network)
    replace_tmp(folder)
    [application] = [it for it in TIMEOUTS if it.name == folder.name]
    laptop, cwd, dialect = Laptop(Rig(folder), folder / "home"), project(folder), DIALECTS[application]
    model = Model([Call(application.tool_name("build", SERVER), arguments) for arguments in ARGUMENTS])

    def answer(api: Api, request: Json) -> str:
        dawdle(folder)
        return model.answer(api, request)

    with serving(answer) as model_url:
        setting = Setting(laptop.home, model_url, [], server_command(folder), patient=True, name=SERVER)
        launch = application.prepare(setting)
        add(laptop.home / dialect.user_file, {dialect.table: {SERVER: TIMEOUTS[application]}})
        laptop.run("import", "--yes")
        process = laptop.rig.spawn(application.name, launch.argv, cwd=cwd, env=laptop.env | launch.env)
        assert process.wait(STEP_SECONDS) == 0, f"{application.name} failed"
    (folder / RESULTS_FILE).write_text(json.dumps(model.seen.results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
