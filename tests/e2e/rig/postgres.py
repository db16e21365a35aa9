"""A PostgreSQL server of a test's own, which listens only on loopback TCP."""

import os
import pwd
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rig import Rig, free_port, until

# At the first, the server shuts down in order. After the second, it has to recover as from a crash.
FAST, IMMEDIATE = signal.SIGINT, signal.SIGQUIT


class Postgres:
    def __init__(self, rig: Rig, folder: Path) -> None:
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        assert versions, "PostgreSQL is not installed"
        self.rig, self.folder, self.programs, self.port = rig, folder, versions[-1], free_port()
        self.url = f"postgres://test@127.0.0.1:{self.port}/postgres"
        self.options: dict[str, Any] = {"cwd": folder}
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        flags = ["--username=test", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]
        assert self._spawn("initdb", *flags).wait() == 0, self._log()
        self.start()

    def start(self) -> None:
        # The kernel keeps what a crashed server has written, so commits last without fsync.
        settings = ["--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"]
        self.process = self._spawn("postgres", f"--port={self.port}", "--shared_buffers=16MB", *settings)
        until(self._is_ready, "PostgreSQL")

    def stop(self, mode: signal.Signals = FAST) -> None:
        self.process.send_signal(mode)
        self.process.wait(60)

    def query(self, sql: str, url: str | None = None) -> list[str]:
        """The rows, with `|` between their columns."""
        flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align"]
        argv = [str(self.programs / "psql"), *flags, "--dbname", url or self.url, "--command", sql]
        return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        return self.rig.spawn("postgres", [self.programs / program, "-D", self.folder, *arguments], **self.options)

    def _is_ready(self) -> bool:
        assert self.process.poll() is None, self._log()
        return subprocess.run([self.programs / "pg_isready", "--quiet", "--dbname", self.url]).returncode == 0

    def _log(self) -> str:
        return (self.rig.folder / "postgres.log").read_text()


@contextmanager
def running_postgres(rig: Rig) -> Iterator[Postgres]:
    # Another user can't enter the rig's folder.
    with TemporaryDirectory(prefix="postgres-") as folder:
        database = Postgres(rig, Path(folder))
        try:
            yield database
        finally:
            database.stop()
