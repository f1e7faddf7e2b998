import numpy as np
import pytest

from benchmarks.shading import best_fixed_factor, best_in_hindsight, earn
from bidloop.bidder import Shader


def market(count, seed=0):
    """Prices of which half sit on two round numbers, and values."""
    random = np.random.default_rng(seed)
    smooth = (50 * random.lognormal(0, 0.6, count)).round()
    prices = np.where(random.random(count) < 0.5, random.choice([20, 70], count), smooth)
    return prices, 100 * random.lognormal(0, 0.5, count)


@pytest.fixture(scope="module")
def shader():
    shader = Shader()
    earn(shader, *market(2000), contexts=[{"site": "a"}] * 2000)
    return shader


@pytest.mark.parametrize("floor", [0, 0.01, 19.99, 70, 5000])
def test_a_bid_lies_from_floor_to_value_and_never_falls_as_value_rises(shader, floor):
    values = np.sort([0, floor, *np.geomspace(1e-3, 1e6, 30), *np.linspace(15, 200, 60)])
    for learner, auction in (
        (Shader(), 0),
        (shader, 0),
        *((shader, n) for n in straying(shader)[:2]),
    ):
        bids = np.array([learner.bid({"site": "a"}, v, floor, auction=auction) for v in values])
        assert (np.diff(bids) >= 0).all()
        assert (bids[values < floor] == 0).all()
        assert ((bids >= floor) & (bids <= values))[values >= floor].all()


def straying(shader):
    bids = np.array([shader.bid({}, 300, auction=str(number)) for number in range(400)])
    return np.flatnonzero(bids != np.median(bids)).tolist()


def test_about_one_auction_in_twenty_strays(shader):
    assert 10 <= len(straying(shader)) <= 32


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_currency_unit_changes_nothing(unit):
    prices, values = market(400)
    scaled = earn(Shader(), prices * unit, values * unit)
    np.testing.assert_allclose(scaled / unit, earn(Shader(), prices, values), rtol=1e-6)


@pytest.mark.slow
def test_each_context_gets_its_own_price():
    prices, values = market(3000)
    dear = np.arange(3000) % 2
    shader = Shader()
    earn(shader, np.where(dear, prices, prices / 8), values, [{"dear": d} for d in dear])
    assert shader.win_probability({"dear": 0}, 15) > 0.8
    assert shader.win_probability({"dear": 1}, 15) < 0.2
    assert shader.bid({"dear": 0}, 150, auction="a") < shader.bid({"dear": 1}, 150, auction="a") / 2


def curve_error(tell):
    prices, values = market(2500)
    shader = Shader()
    earn(shader, prices, values, tell=tell)
    bids = np.geomspace(8, 150, 40)
    return np.mean([abs(shader.win_probability({}, b) - (prices <= b).mean()) for b in bids])


@pytest.mark.slow
def test_known_prices_sharpen_the_curve_and_those_told_on_wins_only_do_not_bend_it():
    blind = curve_error(lambda won: False)
    assert curve_error(lambda won: True) < 0.8 * blind
    assert curve_error(lambda won: won) < 1.1 * blind


def test_a_copy_bids_the_same(shader):
    for original in (shader, Shader()):
        copy = Shader.from_bytes(original.to_bytes())
        for value in (10, 100):
            asked = ({"site": "a"}, value)
            assert copy.bid(*asked, auction="x") == original.bid(*asked, auction="x")
        copy.learn({"site": "a"}, 20, True)
    for damaged in (b"", b"junk", shader.to_bytes()[:-9]):
        with pytest.raises(ValueError, match="not a whole shader"):
            Shader.from_bytes(damaged)


def test_memory_is_bounded_and_what_is_common_is_kept():
    shader = Shader(max_blocks=10)
    for site in range(300):
        shader.learn({"site": site}, 5, won=True)
    assert len(shader.to_bytes()) < 10 * 3000
    assert shader.win_probability({}, 5) > 0.9


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf")])
def test_an_impossible_amount_is_refused(shader, amount):
    for call in (
        lambda: shader.bid({}, amount),
        lambda: shader.bid({}, 1, amount),
        lambda: shader.learn({}, amount, True),
        lambda: shader.learn({}, 1, True, amount),
    ):
        with pytest.raises(ValueError, match="finite number from 0 up"):
            call()


@pytest.mark.slow
def test_it_beats_the_best_fixed_factor_on_real_prices(public_data):
    file = public_data / "ipinyou-prices" / "1458.train.txt"
    prices = np.loadtxt(file, usecols=1, max_rows=30_000)
    values = 1.5 * prices.mean() * np.random.default_rng(1).lognormal(0, 0.5, len(prices))
    earned, late = earn(Shader(), prices, values)[15_000:].sum(), (prices[15_000:], values[15_000:])
    assert earned > 1.03 * best_fixed_factor(*late)
    assert earned > 0.94 * best_in_hindsight(*late)
