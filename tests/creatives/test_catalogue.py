"""From the catalogue's files to vectors."""

import json
import os
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from PIL import Image

from bidloop import InputError
from bidloop.config import parse_config
from streams.creatives.catalogue import Catalogue
from streams.creatives.encoders import Encoder
from streams.creatives.settings import CreativeSettings
from tests.support.media import colour_encoder, write_video
from tests.support.needs import need


def read(folder, text=None, file="creatives.csv", **settings):
    if text is not None:
        (folder / file).write_text(text)
    catalogue = Catalogue(CreativeSettings(files=[folder / file], **settings))
    table = catalogue.read()
    rows = np.hstack([*table.blocks.values()]) if table.ids else []
    return dict(zip(table.ids, rows, strict=True)), catalogue


@pytest.fixture
def colours(tmp_path):
    return {"image_model": str(colour_encoder(tmp_path / "colours"))}


def test_images_and_videos_share_one_space(tmp_path, colours):
    (tmp_path / "art").mkdir()
    Image.new("RGB", (728, 90), "red").save(tmp_path / "art" / "red.jpg")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    write_video(tmp_path / "film.mp4", ["red"] * 25 + ["blue"] * 75)
    text = "ID;Image;Video\nbanner;art\\red.jpg;\nlogo;clear.png;\n\n007;;film.mp4\n"
    vectors, catalogue = read(tmp_path, text, **colours)
    assert catalogue.problems() == []
    assert vectors["banner"] == pytest.approx([1, 0, 0], abs=0.02)
    assert vectors["logo"] == pytest.approx([3**-0.5] * 3, abs=0.01)
    assert vectors["007"] == pytest.approx(np.array([1, 0, 3]) / 10**0.5, abs=0.03)


def test_a_bad_file_is_named_and_skipped(tmp_path, colours):
    Image.new("RGB", (40, 40), "red").save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:60])
    Image.new("1", (8000, 8000)).save(tmp_path / "wide.png")
    with (tmp_path / "heavy.png").open("wb") as file:
        file.truncate(60_000_000)
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "film.mp4").write_text("not a film")
    write_video(tmp_path / "other.mp4", ["red"] * 5)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    wrong = {
        "gone.png,": "does not exist",
        "pipe.png,": "does not exist",
        "cut.png,": "is no image that can be read",
        "wide.png,": "has more than 50,000,000 pixels",
        "heavy.png,": "is larger than 50 MB",
        "http://127.0.0.1:9/a.png,": "is an address",
        ",film.mp4": "is no video that can be read",
        ",list.mp4": "is no video that can be read",
    }
    lines = "".join(f"c{number},{cells}\n" for number, cells in enumerate(wrong))
    vectors, catalogue = read(tmp_path, f"id,image,video\n{lines}good,good.png,\n", **colours)
    assert list(vectors) == ["good"]
    for (cells, cause), problem in zip(wrong.items(), catalogue.problems(), strict=True):
        assert f'"{cells.strip(",")}" {cause}' in problem and "creatives.csv, line" in problem
    assert not catalogue.has_changed()
    (tmp_path / "gone.png").write_bytes((tmp_path / "good.png").read_bytes())
    assert catalogue.has_changed() and list(catalogue.read().ids) == ["c0", "good"]


def test_content_is_encoded_once_whatever_its_name(tmp_path, colours, monkeypatch):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")
    first, _ = read(tmp_path, "id,image\na,a.png\n", **colours)
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "_run", None)
        assert (read(tmp_path, "id,image\na,b.png\n", **colours)[0]["a"] == first["a"]).all()
    Image.new("RGB", (4, 4), "blue").save(tmp_path / "b.png")
    assert read(tmp_path, **colours)[0]["a"].tolist() == [0, 0, 1]


def test_own_vectors_in_every_form(tmp_path):
    rows = [{"id": 1, "vector": [0.5, -2.0]}, {"id": 2, "vector": None}]
    pl.DataFrame(rows).write_parquet(tmp_path / "c.parquet")
    found = [read(tmp_path, file="c.parquet"), read(tmp_path, "\n".join(map(json.dumps, rows)))]
    for cell in ('"[0.5, -2]"', "0.5 -2e0", "0.5|-2", "[ 0.5 -2. ]"):
        found.append(read(tmp_path, f"id,vector\n1.0,{cell}\n2,\n"))
    for vectors, _ in found:
        assert {name: own.tolist() for name, own in vectors.items()} == {"1": [0.5, -2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id,vector\na,"0,5;1,5"\n', "line 2: the vector must be a list"),
        ('id,vector\na,"0,5 1,5"\n', "line 2: the vector must be a list"),
        ("id,vector\na,1 nan\n", "line 2: the vector must be a list"),
        ("id,vector\na,1 2\nb,1 2 3\n", "line 3: the vector has another length"),
        ("id,headline\na,Hello\n", "Name a column text, image, video or vector"),
        ("name,text\na,Hello\n", 'there is no column "id"'),
        (None, "cannot be read"),
    ],
)
def test_a_catalogue_that_cannot_be_used(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_repeated_id_and_a_missing_one_are_told(tmp_path):
    vectors, catalogue = read(tmp_path, "id,vector\na,1 2\nb,1 1\nb,1 1\n,3 3\na,3 4\n")
    assert vectors["a"].tolist() == [3, 4]
    no_id, replaced = catalogue.problems()
    assert "line 5 has no id" in no_id and 'line 6 replaces "a"' in replaced


def test_a_model_that_cannot_be_used(tmp_path, colours):
    with pytest.raises(InputError, match=r"text_model is .*, which has none of these"):
        read(tmp_path, "id,text\na,Hello\n", text_model=str(tmp_path))
    with pytest.raises(InputError, match=r"tokenizer\.json fails"):
        read(tmp_path, text_model=colours["image_model"])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"impressions": {"features": ["banner"]}}, 'feature is "creative", and takes only'),
        ({"features": {"personal": ["creative"]}}, "neither personal nor ignored"),
        ({"model": {"kind": "river", "river": "linear_model.LogisticRegression"}}, '"fm" or "lr"'),
    ],
)
def test_a_config_in_which_content_could_teach_nothing(tmp_path, tables, message):
    usual = {"impressions": {"features": ["creative"]}, "clicks": {}, "creatives": {"files": "c"}}
    with pytest.raises(InputError, match=message):
        parse_config(usual | tables, folder=tmp_path)


@pytest.mark.slow
def test_the_default_text_encoder_knows_meanings(tmp_path):
    texts = ["Cheap flights to Rome", "Fly to Italy for less", "Cheap dog food", "very long " * 900]
    try:
        vectors, _ = read(
            tmp_path, "id,text\n" + "".join(f"{n},{t}\n" for n, t in enumerate(texts))
        )
    except InputError as error:
        need("could not be fetched" not in str(error), "Hugging Face cannot be reached")
        raise
    (flights, _), (italy, _), (dogs, _), (_, words) = (np.split(v, [384]) for v in vectors.values())
    assert flights @ italy > flights @ dogs + 0.2 and np.count_nonzero(words) == 2


@pytest.mark.long
def test_the_default_image_encoder_is_exported_and_tells_fruit_from_cartons(tmp_path, public_data):
    photos = public_data / "grocery-images"
    need(find_spec("torch"), "the extra creatives is not installed")
    names = "Fruit/Banana_001", "Fruit/Banana_002", "Packages/Arla-Standard-Milk_001"
    lines = "".join(f"{n},{photos / name}.jpg\n" for n, name in enumerate(names))
    banana, another, milk = read(tmp_path, "id,image\n" + lines)[0].values()
    assert banana @ another > banana @ milk + 0.2
