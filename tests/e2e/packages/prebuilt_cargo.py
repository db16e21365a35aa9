#!/usr/bin/env python3
"""Stands in for cargo under maturin, and answers the request to compile with the binary in `$PREBUILT`.

maturin builds without the features that the dev-dependencies turn on. The real cargo would therefore compile
tokio and all above it again, and replace the binary that the other tests run.
"""

import json
import os
import subprocess
import sys

arguments = sys.argv[1:]
if arguments[0] != "rustc":
    os.execvp("cargo", ["cargo", *arguments])

[package] = json.loads(subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"]))["packages"]
name = arguments[arguments.index("--bin") + 1]
[target] = [target for target in package["targets"] if target["name"] == name and target["kind"] == ["bin"]]
artifact = {
    "reason": "compiler-artifact",
    "package_id": package["id"],
    "manifest_path": package["manifest_path"],
    "target": target,
    "profile": {"opt_level": "0", "debuginfo": 0, "debug_assertions": True, "overflow_checks": True, "test": False},
    "features": [],
    "filenames": [os.environ["PREBUILT"]],
    "executable": os.environ["PREBUILT"],
    "fresh": True,
}
print(json.dumps(artifact))
