"""Takes the client's files from the tree above. A symbolic link would do, but a clone on Windows may have none."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        tree = here if (here / "PKG-INFO").exists() else here.parent  # An sdist carries its own copies.
        for pattern in self.config["files"]:
            for path in tree.glob(pattern):
                build_data["force_include"][str(path)] = path.relative_to(tree).as_posix()
