"""Some public names load on first use, where no type check sees that their module has moved."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("agents", "bidloop", "bidloop_contract", "online_models", "state", "streams")
    for path in sorted((ROOT / package).rglob("*.py"))
    if "\n__all__ = " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_can_be_imported(name):
    module = importlib.import_module(name)
    assert [public for public in module.__all__ if not hasattr(module, public)] == []
