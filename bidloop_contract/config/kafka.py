"""The [kafka] table: where the brokers are, how to sign in and what the topics are called."""

import os
import re
import ssl
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from bidloop_contract.config.section import ConfigPath, Section
from bidloop_contract.durations import Duration
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind

USERNAME_VARIABLE = "BIDLOOP_KAFKA_USERNAME"
PASSWORD_VARIABLE = "BIDLOOP_KAFKA_PASSWORD"
KEY_PASSWORD_VARIABLE = "BIDLOOP_KAFKA_KEY_PASSWORD"

_TOPIC_NAME = r"[A-Za-z0-9._-]{1,200}"


class KafkaSettings(Section):
    """Secrets come from the environment, never from this table."""

    brokers: tuple[str, ...] = Field(default=("127.0.0.1:9092",), min_length=1)
    """Some of the cluster's brokers, each as "host:port"."""
    prefix: str = "bidloop"
    """What every topic's and consumer group's name starts with."""
    partitions: int = Field(default=4, ge=1, le=1024)
    """Partitions of each input topic, and so the most joiners that can share the work."""
    replication: int | None = Field(default=None, ge=1)
    """Copies of each topic that bidloop creates. By default, the broker's own setting."""
    topics: dict[Literal["impressions", "clicks", "conversions"], str] = Field(default_factory=dict)
    """Input topics that have names of their own, such as { clicks = "ads.clicks" }."""
    rekey: tuple[Literal["impressions", "clicks", "conversions"], ...] = ()
    """Inputs that are not partitioned by murmur2 of `id`. They are copied to a topic that is."""
    shading: bool = False
    """Run the shader role, which learns from won and lost bids what bidders should pay."""
    idle: Duration = Field(default="10s")  # type: ignore[assignment]
    """How long an input must be read to its end before the clock goes on without it."""
    session_timeout: Duration = Field(default="10s")  # type: ignore[assignment]
    """How long a silent worker keeps its partitions before another takes them."""
    tls: bool = False
    """Encrypt connections, and check the brokers' certificates and host names."""
    ca_file: ConfigPath | None = None
    """The authorities to trust, in PEM. By default, the system's."""
    cert_file: ConfigPath | None = None
    """A client certificate in PEM, for brokers that ask for one."""
    key_file: ConfigPath | None = None
    """The certificate's key. If it is encrypted, set BIDLOOP_KAFKA_KEY_PASSWORD."""
    sasl: (
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None
    ) = None
    """How to sign in. PLAIN and SCRAM take BIDLOOP_KAFKA_USERNAME and BIDLOOP_KAFKA_PASSWORD."""
    token_provider: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """For OAUTHBEARER: your function that returns a token, as "module:function"."""
    sasl_extensions: dict[str, str] = Field(default_factory=dict)
    """What is sent with the token, such as Confluent Cloud's { logicalCluster = "lkc-1" }."""
    aws_region: str | None = None
    """For AWS_MSK_IAM. By default, the one in the brokers' names."""
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "lz4"
    """Of the records that bidloop writes."""
    registry: str | None = Field(default=None, pattern=r"^https?://[^\s@]+$")
    """The URL of a Confluent-compatible schema registry, for inputs in Avro, Protobuf or JSON.
    It takes BIDLOOP_REGISTRY_USERNAME and BIDLOOP_REGISTRY_PASSWORD, if they are set."""
    registry_ca_file: ConfigPath | None = None
    """The authorities to trust for the registry, in PEM. By default, the public ones."""

    @field_validator("brokers")
    @classmethod
    def _have_ports(cls, brokers: tuple[str, ...]) -> tuple[str, ...]:
        for broker in brokers:
            found = re.fullmatch(r"(?:\[[0-9a-fA-F:]+\]|[^\s:/,@]+):(\d{1,5})", broker)
            if not found or not 0 < int(found[1]) < 65536:
                raise ValueError('write each broker as "host:port", such as "127.0.0.1:9092"')
        return brokers

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for name in (self.prefix, *self.topics.values()):
            if not re.fullmatch(_TOPIC_NAME, name):
                raise ValueError(
                    f"{name!r} cannot name a topic. Use up to 200 letters, digits, . _ and -"
                )
        if len({self.input_topic(kind) for kind in Kind}) < len(Kind):
            raise ValueError("each kind of event needs a topic of its own")
        if not self.tls and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("certificates are only used with tls = true")
        if (self.sasl == "OAUTHBEARER") != bool(self.token_provider):
            raise ValueError('sasl = "OAUTHBEARER" and token_provider go together')
        if self.sasl == "AWS_MSK_IAM" and not (self.tls and self._region()):
            raise ValueError(
                "AWS_MSK_IAM needs tls = true, and aws_region unless the brokers' names hold it"
            )
        return self

    def topic(self, name: str) -> str:
        """One of bidloop's own topics, such as "models" or "control"."""
        return f"{self.prefix}.{name}"

    def input_topic(self, kind: Kind) -> str:
        """Where producers send this kind of event."""
        names = {str(table): topic for table, topic in self.topics.items()}
        return names.get(f"{kind}s", self.topic(f"{kind}s"))

    def keyed_topic(self, kind: Kind) -> str:
        """Where joiners read this kind of event: the input topic, or its re-keyed copy."""
        return self.topic(f"{kind}s.keyed") if f"{kind}s" in self.rekey else self.input_topic(kind)

    @property
    def compression_type(self) -> str | None:
        return None if self.compression == "none" else self.compression

    def client_options(self, *, for_asyncio: bool = False) -> dict[str, Any]:
        """Keyword arguments for any kafka-python client, or aiokafka's. They hold the password."""
        options: dict[str, Any] = {
            "bootstrap_servers": list(self.brokers),
            "security_protocol": ("SASL_" if self.sasl else "")
            + ("SSL" if self.tls else "PLAINTEXT"),
        }
        if self.tls:
            options["ssl_context"] = self._ssl_context()
        if self.sasl in ("OAUTHBEARER", "AWS_MSK_IAM"):
            from bidloop_contract.kafka import tokens  # a backtest need not load Kafka's client

            source = (
                tokens.imported(self.token_provider)
                if self.token_provider
                else tokens.of_msk(self._region())
            )
            provider = tokens.AsyncProvider if for_asyncio else tokens.Provider
            options["sasl_mechanism"] = "OAUTHBEARER"
            options["sasl_oauth_token_provider"] = provider(source, self.sasl_extensions)
        elif self.sasl:
            options["sasl_mechanism"] = self.sasl
            options["sasl_plain_username"] = _secret(USERNAME_VARIABLE)
            options["sasl_plain_password"] = _secret(PASSWORD_VARIABLE)
        return options

    def _region(self) -> str:
        named = re.search(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com", self.brokers[0])
        return self.aws_region or (named[1] if named else "")

    def _ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            # Python 3.13 alone refuses a CA without key usage, which Kafka's own clients accept.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.cert_file:
                password = os.environ.get(KEY_PASSWORD_VARIABLE, "")
                context.load_cert_chain(self.cert_file, self.key_file, password)
        except OSError as error:
            files = ", ".join(str(f) for f in (self.ca_file, self.cert_file, self.key_file) if f)
            raise InputError(
                f"[kafka] the certificates cannot be loaded ({files}): {error}."
            ) from None
        return context


def _secret(variable: str) -> str:
    if value := os.environ.get(variable):
        return value
    raise InputError(f"[kafka] sasl is set, but {variable} is not. Set it in the environment.")
