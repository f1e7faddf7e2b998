"""What a record that is no JSON looks like."""

import re

_LOOKS = {
    rb"\x00....": "Avro, Protobuf or JSON for a schema registry (set registry under [kafka])",
    rb"\x03[\x00\x05].{16}": "one for AWS Glue's schema registry, which cannot be read",
    rb"\xc3\x01": "Avro's single-object encoding, which cannot be read",
    rb"Obj\x01": "a whole Avro file",
    rb"PAR1": "a whole Parquet file",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": "compressed data (let Kafka compress instead)",
    rb"\xac\xed": "a serialised Java object",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\xff\xfe|\xfe\xff|\{\x00": "UTF-16 text (write UTF-8)",
    rb"\s*<[?\w]": "XML",
    rb"eyJ[\w+/=-]+$": "JSON in base64",
    rb"(?!\s*[\[{\"]).*[\x00-\x08\x0e-\x1f]": "Avro or Protobuf without a schema's id",
    rb"[\w.-]+=[^&]*&": "a URL's query (send those to `bidloop collect`)",
    rb"[^\[{\"]*[,;\t|]": "a row of CSV",
}


def looks_like(record: bytes) -> str | None:
    """
    >>> looks_like(b"a1,1710928800,news"), looks_like(b'{"id": ')
    ('a row of CSV', None)
    """
    start = record[:1000]
    return next((name for mark, name in _LOOKS.items() if re.match(mark, start, re.DOTALL)), None)
