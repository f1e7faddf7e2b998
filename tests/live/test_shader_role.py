import json

import numpy as np
import pytest

from bidloop.bidder import Shader, SharedShader
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.shading_topics import TornShaderError, read_shader, shader_records
from bidloop_contract.kafka.topics import ensure_topics
from streams.kafka.outbox import Outbox
from tests.support.kafka import free_port, wait_for
from tests.support.live import Loop

TABLES = {"clicks": {"features": ["site"]}, "conversions": {}}


def outcomes(count, seed):
    bids = np.random.default_rng(seed).uniform(0.5, 6, count).tolist()
    return [({"site": "a"}, bid, bid >= 2) for bid in bids]


@pytest.mark.kafka
@pytest.mark.slow
def test_bidders_share_one_shader_that_learns_each_auction_once_through_a_crash(broker, tmp_path):
    first, second, alone = outcomes(1500, 0), outcomes(1500, 1), Shader()
    for outcome in first + second:
        alone.learn(*outcome)
    with Loop(broker, tmp_path, TABLES, kafka={"shading": True, "partitions": 1}) as loop:
        worker = loop.start("--role", "shader")
        with (
            SharedShader(broker, loop.kafka.prefix) as teacher,
            SharedShader(broker, loop.kafka.prefix) as follower,
        ):
            for outcome in first:
                teacher.learn(*outcome)
            wait_for(lambda: follower.auctions == 1500, "the first shader")
            bad = [b"junk", None, json.dumps({"context": {}, "bid": 0, "won": True}).encode()]
            loop.send("auctions", [(b"k", value, 0) for value in bad])
            for outcome in second:
                teacher.learn(*outcome)
            wait_for(lambda: loop.status()["shading"]["auctions"] > 1500, "more to be learned")
            worker.kill()
            loop.start("--role", "shader", disk=tmp_path / "another disk")
            wait_for(lambda: follower.auctions == 3000, "the second shader")
            assert 2 <= follower.bid({"site": "a"}, 10, auction="a") < 2.4
        with Cluster(loop.kafka) as cluster:
            head, data = read_shader(cluster)
        assert (head.auctions, head.rejected) == (3000, 3)
        published = Shader.from_bytes(data)
        for _, bid, _ in first[:50]:
            assert published.win_probability({}, bid) == alone.win_probability({}, bid)
        status = wait_for(lambda: (s := loop.status())["shading"]["published"] == 3000 and s, "it")
        assert [part["lag"] for part in status["parts"] if part["name"] == "shader"] == [0]


@pytest.mark.kafka
@pytest.mark.slow
def test_a_reader_gets_the_last_whole_shader_of_any_size(broker, tmp_path):
    with Loop(broker, tmp_path, TABLES, kafka={"shading": True, "partitions": 1}) as loop:
        kafka, data = loop.kafka, np.random.default_rng(0).bytes(1_300_000)
        ensure_topics(kafka, loop.config.kinds())
        with Cluster(kafka) as cluster:
            assert read_shader(cluster) is None
            crashing = Outbox(kafka, "shader")
            records = shader_records(data, offsets={0: 5}, auctions=5, rejected=0)
            with crashing.transaction():
                for key, value in records.items():
                    crashing.send(kafka.topic("shading"), value, key)
            with pytest.raises(ZeroDivisionError), crashing.transaction():
                crashing.send(kafka.topic("shading"), b"half", b"part/0").get(30)
                raise ZeroDivisionError
            Outbox(kafka, "shader").close()
            crashing.close()
            assert read_shader(cluster)[1] == data
            loop.send("shading", [(b"head", b"junk", 0)])
            with pytest.raises(TornShaderError):
                wait_for(lambda: not read_shader(cluster), "the junk to be seen", 20)


@pytest.mark.slow
def test_the_role_is_refused_unless_the_config_asks_for_it(tmp_path):
    loop = Loop(f"127.0.0.1:{free_port()}", tmp_path, TABLES)
    assert "shading = true" in loop.command("run", "--role", "shader", status=2).stderr
