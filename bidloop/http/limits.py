"""The limits that both servers have. Commands read them without loading aiohttp."""

SHORTEST_TOKEN = 16
MAX_HEADER_BYTES = 16 * 1024
BODY_SECONDS = 10
