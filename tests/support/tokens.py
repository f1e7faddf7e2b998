"""Token providers for a broker that takes unsigned tokens."""

import base64
import json
import time

LIFETIME_S = 8


def short_lived():
    parts = (
        {"alg": "none"},
        {"sub": "loop", "iat": time.time() - 1, "exp": time.time() + LIFETIME_S},
    )
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in parts)
    return "".join(f"{part.rstrip('=')}." for part in encoded)


def unavailable():
    raise RuntimeError("the issuer is away")
