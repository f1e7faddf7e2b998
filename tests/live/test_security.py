"""The whole loop on listeners that ask for TLS and SCRAM, or for a token."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from bidloop_contract.config.kafka import PASSWORD_VARIABLE, USERNAME_VARIABLE
from tests.support.kafka import Broker, with_listener, with_scram_listener
from tests.support.live import Loop, outcome
from tests.support.needs import need
from tests.support.tokens import LIFETIME_S

pytestmark = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.long]

PASSWORD = "made-up-for-this-test"


@pytest.fixture
def guarded(tmp_path):
    """The guarded listener's address, and its certificate."""
    need(shutil.which("openssl"), "a certificate needs openssl")
    key, certificate, both = (tmp_path / name for name in ("key.pem", "ca.pem", "both.pem"))
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    )
    command = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    both.write_text(key.read_text() + certificate.read_text())
    settings, plain, safe = with_scram_listener("SASL_SSL")
    settings += ["ssl.keystore.type=PEM", f"ssl.keystore.location={both}"]
    with Broker(tmp_path / "kafka", settings, plain) as broker:
        admin = KafkaAdminClient(bootstrap_servers=broker.address)
        user = UserScramCredentialUpsertion("loop", ScramMechanism.SCRAM_SHA_512, PASSWORD)
        admin.alter_user_scram_credentials([user])
        admin.close()
        yield f"127.0.0.1:{safe}", certificate


def test_the_loop_signs_in_over_tls_and_never_shows_its_password(
    guarded, tmp_path, funnel, monkeypatch
):
    address, certificate = guarded
    security = {"tls": True, "ca_file": certificate, "sasl": "SCRAM-SHA-512", "partitions": 1}
    with Loop(address, tmp_path / "loop", funnel, kafka=security) as loop:
        monkeypatch.setenv(USERNAME_VARIABLE, "loop")
        monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
        assert PASSWORD_VARIABLE in loop.command("status", status=2).stderr
        monkeypatch.setenv(PASSWORD_VARIABLE, f"not-{PASSWORD}")
        refusal = loop.command("run", status=1).stderr
        assert "sasl" in refusal and PASSWORD not in refusal and "Traceback" not in refusal

        monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
        worker = loop.start()
        loop.replay()
        assert outcome(loop.wait_until(lambda status: status["version"])) == outcome(
            loop.backtest()
        )
        assert worker.stop() == 0
        assert PASSWORD not in worker.text()


def test_the_loop_signs_in_with_tokens_that_expire(tmp_path, funnel, monkeypatch):
    login = 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
    settings, plain, safe = with_listener("SASL_PLAINTEXT", "OAUTHBEARER", login)
    settings.append("connections.max.reauth.ms=60000")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    security = {"sasl": "OAUTHBEARER", "token_provider": "tests.support.tokens:short_lived"}
    with (
        Broker(tmp_path / "kafka", settings, plain),
        Loop(
            f"127.0.0.1:{safe}", tmp_path / "loop", funnel, kafka=security | {"partitions": 1}
        ) as loop,
    ):
        worker = loop.start()
        worker.wait_until_it_says("The learner is at work")
        time.sleep(2 * LIFETIME_S)
        loop.replay()
        assert outcome(loop.wait_until(lambda status: status["version"])) == outcome(
            loop.backtest()
        )
        assert worker.stop() == 0
        assert "eyJ" not in worker.text()

        loop.configure(kafka={"token_provider": "tests.support.tokens:unavailable"})
        refusal = loop.command("status", status=1).stderr
        assert "the issuer is away" in refusal and "Traceback" not in refusal
