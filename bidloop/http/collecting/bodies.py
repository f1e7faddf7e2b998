"""The records in a request: its query, a form, JSON or JSON Lines, perhaps gzipped."""

import zlib
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web

from bidloop.http.answers import Refusal
from bidloop.http.bodies import read_body, too_large
from bidloop_contract.events.json_values import decode_object
from bidloop_contract.limits import MAX_COLUMNS, MAX_RECORD_BYTES

MAX_RECORDS = 1000


async def read_records(request: web.Request) -> list[dict[str, Any]]:
    """The query's parameters fill in whatever a record in the body leaves out."""
    body = await _body(request)
    try:
        shared = _form(request.rel_url.raw_query_string)
        text = body.removeprefix(b"\xef\xbb\xbf").strip()
        if not text:
            return [shared]
        if text[:1] not in b"[{":
            return [shared | _form(text.decode())]
        records = _json(text)
    except UnicodeError:
        raise Refusal(400, "the request is not UTF-8") from None
    except ValueError as error:
        raise Refusal(400, str(error)) from None
    return [shared | record for record in records]


async def _body(request: web.Request) -> bytes:
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Refusal(415, "the body may be gzipped, or not encoded at all")
    body = await read_body(request, MAX_RECORD_BYTES)
    return _unzipped(body) if encoding == "gzip" else body


def _unzipped(body: bytes) -> bytes:
    """The limit holds before the memory is taken."""
    unzip = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        plain = unzip.decompress(body, MAX_RECORD_BYTES + 1)
    except zlib.error:
        plain = b""
    if len(plain) > MAX_RECORD_BYTES:
        raise too_large(MAX_RECORD_BYTES)
    if not unzip.eof or unzip.unused_data:
        raise Refusal(400, "the body is not one whole gzip stream")
    return plain


def _form(text: str) -> dict[str, Any]:
    pairs = parse_qsl(text, errors="strict", max_num_fields=MAX_COLUMNS)
    fields: dict[str, Any] = dict(pairs)
    if len(fields) < len(set(pairs)):
        raise ValueError("a parameter is given twice, with different values")
    fields.pop("token", None)
    if "features" in fields:
        fields["features"] = decode_object(fields["features"].encode())
    return fields


def _json(text: bytes) -> list[dict[str, Any]]:
    too_many = Refusal(413, f"a request may hold {MAX_RECORDS:,} records")
    lines = text.splitlines()
    if text.startswith(b"["):
        records: list[Any] = decode_object(b'{"":%b}' % text)[""]
    elif lines[0].rstrip().endswith(b"}"):
        if len(lines) > 2 * MAX_RECORDS:
            raise too_many
        records = [decode_object(line) for line in lines if line.strip()]
    else:
        records = [decode_object(text)]
    if len(records) > MAX_RECORDS:
        raise too_many
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each record has to be a JSON object")
    return records
