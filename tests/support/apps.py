"""A small simulated app market, whose windows close within its five days."""

from dataclasses import replace

from bidloop.simulator import WORLDS, simulate
from tests.support.stages import variant

WORLD = replace(WORLDS["app-funnel"], click_rate=0.1, payers=0.25, campaigns=8, advertisers=4)
UNSEEN = """
[[campaigns]]
name = "not yet run"
goal = "purchase"
window = "3d"
"""


def app_market(folder, impressions):
    """Its config."""
    path = simulate(WORLD, folder, impressions=impressions, days=5, fields=8, format="parquet")
    path.write_text(path.read_text().replace('window = "30d"', 'window = "4d"'))
    return variant(path, f'{UNSEEN}\n[publish]\nevery = "1d"\n', "all")
