"""What the benchmarks on Kafka share: a scratch folder, and a broker unless one is named."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.kafka import Broker


@contextmanager
def kafka_bench(parser):
    """Yields the parsed options, the broker's address and the folder."""
    parser.add_argument("--broker", help="host:port. By default, one is started.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        address = options.broker or stack.enter_context(Broker(Path(name, "kafka"))).address
        yield options, address, Path(name)
