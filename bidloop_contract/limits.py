"""The limits on what is read. Each is checked before the memory that it guards is taken."""

LARGEST_NUMBER = 3.4e38
"""Models compute in float32."""
MAX_RECORD_BYTES = 1 << 20
"""A line of a file, a Kafka record, or the body of a request once it is decompressed."""
RECORD_BYTES = 900_000
"""What we put into one record, safely under the 1 MiB that a broker takes by default."""
MAX_ID_BYTES = 256
"""The longest id, campaign or other value that is kept as text."""
MAX_COLUMNS = 2000
MAX_NESTING = 32
"""Objects and lists within each other, in JSON."""
MAX_DOCUMENT_BYTES = 256 << 20
"""A file that can only be read whole: a workbook once unpacked, or one JSON document."""
MAX_SHEET_CELLS = 30_000_000

TOO_LONG = f"the record is longer than {MAX_RECORD_BYTES >> 20} MiB"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} deep"

LONGEST_WAIT_S = 2 * 86_400
"""From a bid to the showing of its ad."""
