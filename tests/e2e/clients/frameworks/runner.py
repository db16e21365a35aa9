"""The frameworks, and how to run agents on each in its own Python environment."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

from rig import E2E, TOOLS

NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}


@dataclass
class Framework:
    module: str
    environment: str
    model: str
    hides_notices: bool = False

    def run(self, model_url: str, turns: list[dict[str, Any]]) -> list[Any]:
        arguments = json.dumps([turn | {"model": self.model} for turn in turns])
        python = str(TOOLS / self.environment / "bin/python")
        argv = [python, "-B", "-m", "clients.frameworks.worker", self.module, arguments]
        env = {"OPENAI_BASE_URL": model_url, "OPENAI_API_KEY": "unused", **NO_TELEMETRY}
        output = subprocess.check_output(argv, cwd=E2E, env=env, timeout=180)
        return [json.loads(answer) for answer in json.loads(output)]


FRAMEWORKS = [
    Framework("with_langchain", "langchain", "openai:scripted"),
    Framework("with_openai_agents", "python", "scripted"),
    Framework("with_pydantic_ai", "python", "openai:scripted", hides_notices=True),
]
