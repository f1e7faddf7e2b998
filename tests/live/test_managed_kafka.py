import asyncio
import base64
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
from kafka.errors import PolicyViolationError

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka import topics


def test_msk_gets_a_token_that_is_signed_for_its_region(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    brokers = ("b-1.ads.abc.c2.kafka.eu-west-1.amazonaws.com:9098",)
    kafka = KafkaSettings(brokers=brokers, tls=True, sasl="AWS_MSK_IAM")
    options, for_asyncio = kafka.client_options(), kafka.client_options(for_asyncio=True)
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    provider = "sasl_oauth_token_provider"
    for token in (options[provider].token(), asyncio.run(for_asyncio[provider].token())):
        query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
        assert query["Action"] == ["kafka-cluster:Connect"]
        assert "/eu-west-1/kafka-cluster/" in query["X-Amz-Credential"][0]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"sasl": "OAUTHBEARER"}, "go together"),
        ({"sasl": "AWS_MSK_IAM", "tls": True}, "aws_region"),
        ({"sasl": "OAUTHBEARER", "token_provider": "no_such:token"}, "cannot be imported"),
    ],
)
def test_a_sign_in_that_cannot_work_says_why(settings, problem):
    with pytest.raises((ValueError, InputError), match=problem):
        KafkaSettings(**settings).client_options()


def test_a_service_that_keeps_its_tuning_to_itself_still_gets_the_vital_settings(monkeypatch):
    created = {}

    class Admin(mock.Mock):
        def create_topics(self, asked, *_, **__):
            refused = {n for n, t in asked.items() if "min.cleanable.dirty.ratio" in t["configs"]}
            created.update({n: t["configs"] for n, t in asked.items() if n not in refused})
            codes = {name: PolicyViolationError.errno * (name in refused) for name in asked}
            return {"topics": [{"name": n, "error_code": code} for n, code in codes.items()]}

    admin = Admin(**{"list_topics.return_value": [], "describe_topics.return_value": []})
    monkeypatch.setattr(topics, "KafkaAdminClient", lambda **_: admin)
    topics.ensure_topics(KafkaSettings(), Kind)
    assert created["bidloop.models"] == {"cleanup.policy": "compact"}
