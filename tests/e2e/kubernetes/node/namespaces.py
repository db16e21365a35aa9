"""Makes the namespaces that keep the node apart from the host, and that end all of its processes at once."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import Rig, until

NODE_NAME = "node"
# A kubelet refuses a loopback address. This one is reserved for examples, and exists only in the node's network.
NODE_ADDRESS = "192.0.2.1"

INIT = Path(__file__).with_name("init")
KINDS = ["--ipc", "--mount", "--net", "--uts"]
UNSHARE = ["unshare", *KINDS, "--pid", "--fork", "--kill-child", "--mount-proc"]


def why_unavailable() -> str | None:
    """A user namespace would not do, since pods run as other users than the kubelet."""
    tried = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return None if tried.returncode == 0 else tried.stderr.strip() or "unshare failed"


@contextmanager
def created(rig: Rig) -> Iterator[list[str]]:
    """Yields the command that runs another in the namespaces, and in the rig's folder."""
    # The pipe closes even if the tests are killed, and `init` then takes the node with it.
    with rig.spawn("init", [*UNSHARE, INIT, NODE_NAME, NODE_ADDRESS], stdin=subprocess.PIPE) as unshare:
        log = rig.folder / "init.log"
        until(lambda: unshare.poll() is not None or log.read_text().endswith("ready\n"), "the namespaces")
        assert unshare.poll() is None, log.read_text()
        init = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().strip()
        # The host's variables stay out, since an HTTP proxy that they name can't be reached from here.
        env = ["env", "--ignore-environment", f"PATH={os.environ['PATH']}", "HOME=/run/tmp", "TMPDIR=/run/tmp"]
        yield ["nsenter", f"--target={init}", *KINDS, "--pid", "--wd", *env]
