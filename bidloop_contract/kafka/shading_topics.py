"""Won and lost bids on their way to the shader, and the whole shader on its way to bidders.

A shader is written in one transaction: its bytes as `part/<index>`, then `head`. The head also says
how far the auctions had been read, so the topic is the role's only state.
"""

import hashlib
from typing import Annotated, Any

import msgspec

from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.model_topic import CHUNK_BYTES

HEAD_KEY = b"head"

_Text = Annotated[str, msgspec.Meta(max_length=256)]
_MOST = 1e12


class AuctionOutcome(msgspec.Struct, omit_defaults=True):
    """One record of the auctions topic, in JSON."""

    context: Annotated[dict[_Text, _Text | bool | int | float | None], msgspec.Meta(max_length=16)]
    bid: Annotated[float, msgspec.Meta(ge=1 / _MOST, le=_MOST)]
    won: bool
    minimum_to_win: Annotated[float, msgspec.Meta(ge=0, le=_MOST)] | None = None


class ShadingHead(msgspec.Struct):
    parts: int
    sha256: str
    offsets: dict[int, int]
    """By partition of the auctions topic, the first offset that it has not learned from."""
    auctions: int
    rejected: int


class TornShaderError(ValueError):
    """The topic's last records are not one whole shader."""


_OUTCOME = msgspec.json.Decoder(AuctionOutcome)


def read_outcome(value: bytes | None) -> AuctionOutcome | None:
    """None for a record that is no outcome.

    >>> read_outcome(b'{"context": {"site": "a"}, "bid": 0.002, "won": false}').bid
    0.002
    >>> read_outcome(b'{"context": {}, "bid": -1, "won": true}')
    """
    try:
        return _OUTCOME.decode(value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def shader_records(data: bytes, **facts: Any) -> dict[bytes, bytes]:
    """The keys and values of one transaction. `facts` are the rest of its `Head`."""
    starts = enumerate(range(0, len(data), CHUNK_BYTES))
    parts = {b"part/%d" % index: data[start : start + CHUNK_BYTES] for index, start in starts}
    head = ShadingHead(len(parts), hashlib.sha256(data).hexdigest(), **facts)
    return parts | {HEAD_KEY: msgspec.json.encode(head)}


def read_shader(cluster: Cluster) -> tuple[ShadingHead, bytes] | None:
    """The latest shader, or None before the first."""
    partition = cluster.kafka.topic("shading"), 0
    end = cluster.ends([partition])[partition]
    # As a rule, the head is followed only by its transaction's marker.
    tail = list(cluster.read({partition: range(max(end - 2, 0), end)}))
    last = tail[-1] if tail else cluster.last([partition]).get(partition)
    if last is None:
        return None
    try:
        head = msgspec.json.decode(last.value or b"", type=ShadingHead)
    except msgspec.DecodeError:
        raise TornShaderError(f'"{partition[0]}" does not end in a head') from None
    parts = cluster.read({partition: range(max(last.offset - head.parts, 0), last.offset)})
    data = b"".join(record.value or b"" for record in parts)
    if hashlib.sha256(data).hexdigest() != head.sha256:
        raise TornShaderError(f'the shader in "{partition[0]}" does not match its hash')
    return head, data
