from itertools import groupby

import numpy as np
import pytest

from bidloop.bidder import AdIndex, Model
from tests.support.snapshots import CAMPAIGNS, Toy
from tests.support.versions import trained_version

AD_COUNT = 1500


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version")
    trained_version().write(folder)
    return Model.load(folder)


@pytest.fixture(scope="module")
def market(model):
    """Ads and requests, from values that the version knows."""
    names, rows = model.manifest.categorical, Toy().rows["categorical"].tolist()
    rows = [dict(zip(names, row, strict=True)) for row in rows]
    ads = [
        {"campaign": CAMPAIGNS[at % 4], "advertiser": at % 4, "site": row["site"], "a": row["a"]}
        for at, row in enumerate(rows[:AD_COUNT])
    ]
    requests = [
        {"b": row["b"], "c": row["c"], "tags": row["tags"], "age": at, "time": 3600 * at}
        for at, row in enumerate(rows[:60])
    ]
    return ads, requests[:32], requests[32:]


def recall(found, exact):
    return np.mean(exact[found.ads] >= np.sort(exact)[-len(found.ads)] * (1 - 1e-5))


def test_the_short_list_holds_the_exhaustive_top_ten(model, market):
    ads, sample, requests = market
    index, recalls, tops = AdIndex(model, ads, sample, shortlist=11), [], []
    for request in requests:
        found, exact = index.rank(request), model.score(ads, shared=request).expected_value
        np.testing.assert_allclose(found.worth, exact[found.ads], rtol=1e-5)
        assert len(found.ads) == 10 and (np.diff(found.worth) <= 0).all()
        recalls.append(recall(found, exact))
        tops += np.argsort(exact)[-10:].tolist()
    one_list_for_all = np.sort(np.bincount(tops))[-11:].sum() / len(tops)
    assert np.mean(recalls) > max(0.95, one_list_for_all)


@pytest.mark.parametrize("count", [30, AD_COUNT], ids=["all are scored", "short list"])
def test_weights_and_the_click_floor_rule_ads_out(model, market, count):
    ads, sample, requests = market[0][:count], *market[1:]
    weights = np.arange(count) % 3
    scores = model.score(ads, shared=requests[0])
    floor = float(np.quantile(scores.p_click, 0.6)) * 1.0001
    index = AdIndex(model, ads, sample, shortlist=25, click_floor=floor)
    found = index.rank(requests[0], 3, weights)
    assert (found.scores.p_click >= floor).all() and weights[found.ads].all()
    assert recall(found, scores.expected_value * weights * (scores.p_click >= floor)) == 1
    assert index.rank(requests[0], weights=weights * 0).ads.tolist() == []
    with pytest.raises(ValueError, match="for each ad"):
        index.rank(requests[0], weights=weights[1:])


def test_groups_of_ads_are_ruled_out_whole_without_losing_the_best(model, market):
    """Each group has one campaign and site. 64 × 11 of the 1,500 ads are estimated."""
    ads = sorted(market[0], key=lambda ad: (ad["campaign"], ad["site"]))
    sizes = [len(list(run)) for _, run in groupby(ads, lambda ad: (ad["campaign"], ad["site"]))]
    index, recalls = AdIndex(model, ads, market[1], shortlist=11, groups=sizes), []
    weights = 1 + np.arange(AD_COUNT) % 2
    for request in market[2]:
        exact = model.score(ads, shared=request).expected_value * weights
        recalls.append(recall(index.rank(request, weights=weights), exact))
    assert np.mean(recalls) > 0.95
    with pytest.raises(ValueError, match="add up"):
        AdIndex(model, ads, market[1], groups=sizes[1:])


def test_no_advertiser_comes_first_more_often_than_its_share(model, market):
    ads, sample, requests = market
    index = AdIndex(model, ads[:8], sample, advertiser_share=0.4)
    firsts = np.array([ads[index.rank(requests[0], 1).ads[0]]["advertiser"] for _ in range(1300)])
    for start in (0, 150, 300):
        assert sorted(np.bincount(firsts[start : start + 1000]))[-3:] == [200, 400, 400]


def test_ads_that_the_version_cannot_tell_apart_are_still_ranked(model, market):
    _, sample, requests = market
    index = AdIndex(model, [{"campaign": f"new {at}"} for at in range(300)], sample[:1])
    assert len(set(index.rank(requests[0]).ads.tolist())) == 10
