"""Tokens for signing in to Kafka with OAUTHBEARER, which MSK's IAM also goes through."""

import asyncio
import logging
import pkgutil
from collections.abc import Callable, Mapping

from kafka.net.sasl.oauth import AbstractTokenProvider

from bidloop_contract.errors import InputError, needs_extra

Source = Callable[[], str]

_log = logging.getLogger(__name__)


def imported(name: str) -> Source:
    try:
        source: Source = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f'[kafka] token_provider "{name}" cannot be imported: {error}. Install its module, or '
            "put its folder on PYTHONPATH."
        ) from None
    return source


def of_msk(region: str) -> Source:
    """Signs with the credentials that AWS's own tools would use."""
    with needs_extra("msk", '[kafka] sasl = "AWS_MSK_IAM"'):
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    return lambda: str(generate_auth_token(region)[0])


class _Provider:
    """It is asked for each new connection, and when a session is about to end."""

    def __init__(self, source: Source, extensions: Mapping[str, str]) -> None:
        self._source, self._extensions = source, dict(extensions)

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def _fetch(self) -> str:
        try:
            token = self._source()
            if not isinstance(token, str):
                raise TypeError(f"it returned {type(token).__name__}, and not the token as text")
        except Exception as error:  # to the clients it is a connection that they will try again
            _log.warning("There is no token for Kafka: %s", error)
            raise ConnectionError(f"there is no token for Kafka: {error}") from None
        return token


class Provider(_Provider, AbstractTokenProvider):  # type: ignore[misc]
    """For kafka-python."""

    def token(self) -> str:
        return self._fetch()


class AsyncProvider(_Provider):
    """For aiokafka."""

    def __init__(self, source: Source, extensions: Mapping[str, str]) -> None:
        from aiokafka import abc  # which a bidder does not have

        abc.AbstractTokenProvider.register(AsyncProvider)
        super().__init__(source, extensions)

    async def token(self) -> str:
        return await asyncio.to_thread(self._fetch)
