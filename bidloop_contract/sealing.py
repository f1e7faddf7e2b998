"""Bytes that only the holder of a secret can read or have written."""

import base64
import hashlib
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 16


class Seal:
    """What is sealed for one purpose opens for no other.

    >>> seal = Seal("a secret", "example")
    >>> seal.open_text(seal.close_text(b"hello"))
    b'hello'
    """

    def __init__(self, secret: str, purpose: str) -> None:
        self._secret = f"{purpose}\0{secret}".encode(errors="replace")

    def close(self, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher(nonce).encrypt(nonce, content, None)

    def open(self, sealed: bytes) -> bytes:
        """Raises `ValueError` for what this secret has not sealed."""
        nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return self._cipher(nonce).decrypt(nonce, rest, None)
        except InvalidTag:
            raise ValueError("the seal is broken") from None

    def close_text(self, content: bytes) -> str:
        """In letters that a URL takes as they are."""
        return base64.urlsafe_b64encode(self.close(content)).decode().rstrip("=")

    def open_text(self, sealed: str) -> bytes:
        return self.open(base64.urlsafe_b64decode(sealed + "=="))

    def _cipher(self, nonce: bytes) -> AESGCM:
        """A key for each message, since one key is safe for only some four billion."""
        return AESGCM(hashlib.blake2b(self._secret, digest_size=32, salt=nonce).digest())
