"""The scoring server and the collector, and what they share. Both run on aiohttp."""
