import pytest

from tests.support.live import simulated


@pytest.fixture(scope="session")
def funnel(tmp_path_factory):
    """The config of simulated logs in CSV, two of whose clicks cannot be read."""
    config = simulated(tmp_path_factory.mktemp("funnel"))
    clicks = config.with_name("clicks.csv")
    header, *rows = clicks.read_text().splitlines()
    for at in (5, 500):
        cells = zip(header.split(","), rows[at].split(","), strict=True)
        rows[at] = ",".join("yesterday" if name == "time" else cell for name, cell in cells)
    clicks.write_text("\n".join([header, *rows, ""]))
    return config
