"""What an exchange bills a fleet whose notices go astray, as a share of the budget. Simulated."""

import argparse
import logging
import tempfile
from dataclasses import replace

from bidloop.cli.console import print_table
from tests.support.fleet import BROKEN, DEAR, HEALTHY, run_day
from tests.support.valkey import Valkey

MARKETS = {"1 bid in 4 wins": {}, "1 in 12": DEAR}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    options, rows = parser.parse_args(), []
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        for name, scenario in (HEALTHY | BROKEN).items():
            rows.append([name])
            amiss = 0
            for market in MARKETS.values():
                days = []
                for seed in range(options.seeds):
                    with Valkey(tempfile.mkdtemp(dir=folder), "--appendonly", "yes") as valkey:
                        days.append(run_day(replace(scenario, **market), seed, valkey))
                billed = [day.billed for day in days]
                rows[-1].append(f"{min(billed):.1%} to {max(billed):.1%}")
                amiss += sum(day.logged[win] != 1 for day in days for win in day.told)
            rows[-1].append(str(amiss))
    print_table(["Notices", *MARKETS, "Wins not logged once"], rows)


if __name__ == "__main__":
    main()
