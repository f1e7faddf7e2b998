"""Takes the client's packages from the project above, or from a source archive's own copy."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PARTS = ("bidloop/__init__.py", "bidloop/bidder", "bidloop/producer", "bidloop_contract")


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        source = here if (here / "bidloop").is_dir() else here.parent
        build_data["force_include"] |= {str(source / part): part for part in PARTS}
