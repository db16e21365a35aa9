"""What `laptop.py` saw before an import, after it, and after undoing it."""

from dataclasses import dataclass
from pathlib import Path

from clients.real.model import Seen
from clients.real.model_apis import Json

PROJECTS = ["shop", "blog"]
SERVER = "fs"
DENIED_TOOL = "create_directory"
STORY_FILE = "story.pickle"


@dataclass(frozen=True)
class Window:
    """`made` has what its call made, by the path from the home folder: a file's text, or `None` for a folder."""

    seen: Seen
    made: dict[str, str | None]


@dataclass(frozen=True)
class Visit:
    """One application's windows by project, and the background proxy's status while they were all open."""

    windows: dict[str, Window]
    status: Json | None


@dataclass(frozen=True)
class Story:
    """The visits are by application, and the configs are by their paths from the home folder."""

    home: Path
    imported: dict[str, Visit]
    denied: dict[str, Visit]
    configs_before: dict[str, bytes]
    configs_imported: dict[str, bytes]
    configs_used: dict[str, bytes]
    configs_undone: dict[str, bytes]
    last_status: Json | None
