"""Some public names load on first use, where no type check sees that their module has moved."""

import importlib
import inspect
import re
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


NOT_MADE_BY_USERS = {
    *("Assignment", "Backtest", "Decision", "Notice", "Opportunity", "Placement", "Profile"),
    *("Ranking", "Scores", "Visit", "FleetLedger", "Ledger", "Trader"),
}
PACKAGES = "bidloop", "bidloop.bidder", "bidloop.bidder.openrtb", "online_models"


@pytest.mark.parametrize("name", [*PACKAGES, "bidloop.simulator", "bidloop.simulator.auctions"])
def test_every_class_that_users_make_has_an_example_and_names_its_parameters(name):
    module = importlib.import_module(name)
    for public in sorted(set(module.__all__) - NOT_MADE_BY_USERS):
        made = getattr(module, public)
        if inspect.isclass(made) and not issubclass(made, Exception):
            assert ">>>" in made.__doc__, public
            if not hasattr(made, "__dataclass_fields__") and not hasattr(made, "model_fields"):
                described = re.findall(r"^ *(\w+(?:, \w+)*)\n {8}\S", made.__doc__, re.MULTILINE)
                assert set(inspect.signature(made).parameters) <= set(
                    ", ".join(described).split(", ")
                )
