"""Texts, and images of any size, as the rows of a Dataset."""

import io
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import jaxunlearn as ju
from tests.core.forms import Records, Source, plain

TEXTS = ["pay my card", "", "nul\0", "spaces  ", "日本語 🙂", "pay my card", "1.5"]
LABELS = ["a", "b", "a", "b", "a", "a", "b"]
RNG = np.random.default_rng(0)
PIXELS = [RNG.integers(0, 256, shape, np.uint8) for shape in [(4, 5, 3), (7, 2, 3), (3, 3), (2, 6, 4)]]


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


FILES = list(map(encoded, PIXELS))


@pytest.fixture
def paths(tmp_path):
    for number, content in enumerate(FILES):
        (tmp_path / f"{number}.png").write_bytes(content)
    return [tmp_path / f"{number}.png" for number in range(len(FILES))]


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda texts: np.array(texts, object),
        lambda texts: np.array(texts, np.dtypes.StringDType()),
        lambda texts: pd.Series(texts, dtype=object),
        lambda texts: pd.Series(texts, dtype="string[pyarrow]"),
        lambda texts: pd.Series(texts, dtype="category"),
        pd.Series,
        pa.array,
        lambda texts: pa.chunked_array([texts[:2], texts[2:]]),
        Records,
        lambda texts: Source(np.array(texts, object)),
    ],
)
def test_texts_are_kept_exactly_in_every_form(form):
    data = ju.Dataset(form(TEXTS), LABELS)
    assert data.read().dtype == object
    assert [text for _, chunk in data.chunks(3) for text in chunk] == TEXTS
    assert data[[3, 2]].read().tolist() == ["spaces  ", "nul\0"]
    assert data.fingerprint == ju.Dataset(TEXTS[::-1], LABELS[::-1]).fingerprint
    assert data.fingerprint != ju.Dataset([text.rstrip("\0") for text in TEXTS], LABELS).fingerprint
    assert ju.Request.rows([0]).resolve(data).copies.tolist() == [5]
    assert plain(pickle.loads(pickle.dumps(data)).read()) == TEXTS


def test_numpy_texts_and_records_with_fields():
    assert [type(text) for text in ju.Dataset(np.array(["a", "bc"])).read()] == [str, str]
    data = ju.Dataset(Records([{"text": text, "y": y} for text, y in zip(TEXTS, LABELS, strict=True)]), "y")
    assert data.fingerprint == ju.Dataset(TEXTS, LABELS).fingerprint


def test_one_long_text_does_not_widen_the_others():
    texts = ["x" * 500_000] + [f"row {number}" for number in range(2000)]
    tracemalloc.start()
    copy = pickle.loads(pickle.dumps(data := ju.Dataset(texts)))
    assert copy.fingerprint == data.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000  # rows times the longest is a thousand million


@pytest.mark.parametrize("wrap", [list, Records])
def test_images_of_any_size(wrap, paths):
    pictures = list(map(Image.fromarray, PIXELS))
    for given, expected in [(PIXELS, PIXELS), (pictures, PIXELS), (FILES, FILES), (paths, FILES)]:
        data = ju.Dataset(wrap(given))
        assert plain(data.read()) == plain(expected)
        assert data.fingerprint == ju.Dataset(expected).fingerprint
    mixed = ju.Dataset(wrap([paths[0], pictures[1], PIXELS[2], FILES[3]]))
    assert plain(pickle.loads(pickle.dumps(mixed)).read()) == plain([FILES[0], PIXELS[1], PIXELS[2], FILES[3]])


def test_images_are_copied_and_told_apart_by_shape():
    wide, tall = np.ones((2, 3), np.uint8), np.ones((3, 2), np.uint8)
    data = ju.Dataset([wide, tall])
    wide[:] = 9
    assert data.read()[0].max() == 1
    assert data.row_hashes[0] != data.row_hashes[1]
    assert ju.Dataset([wide, wide]).read().shape == (2, 2, 3)


def test_a_palette_gives_its_colours():
    picture = Image.fromarray(PIXELS[0]).quantize(64)
    assert plain(ju.Dataset([picture]).read()) == plain([PIXELS[0]])


def test_files_are_read_on_demand_and_must_not_change(paths, tmp_path):
    data = ju.Dataset(paths, ids=list("abcd"))
    after = ju.Request.rows(["a"]).resolve(data).after
    paths[0].unlink()
    assert plain(after.read()) == FILES[1:]
    with pytest.raises(ju.InputError, match=r"id 'a', is the file .*0\.png.*cannot be read"):
        data.read()
    ju.save(after, tmp_path / "linked", inputs=False)
    for source in (paths, paths[1:]):
        assert plain(ju.load(tmp_path / "linked", source=source).read()) == FILES[1:]
    paths[2].write_bytes(FILES[1])
    with pytest.raises(ju.InputError, match="ids 'c' have changed"):
        after.read()


@pytest.mark.parametrize("rows", [["secret words", "kept", "old words"], [b"secret words", PIXELS[0], b"old words"]])
def test_what_is_saved_holds_nothing_of_rows_that_left(rows, tmp_path):
    new = "new" if isinstance(rows[0], str) else b"new"
    request = ju.Request.combine([ju.Request.rows([0]), ju.Request.corrections([2], x=[new])])
    after = request.resolve(ju.Dataset(rows)).after
    ju.save(after, tmp_path)
    loaded = ju.load(tmp_path)
    assert plain(loaded.read()) == plain([rows[1], new])
    assert loaded.fingerprint == after.fingerprint == ju.Dataset([rows[1], new]).fingerprint
    assert b"words" not in pickle.dumps(after)
    assert len(pickle.loads(pickle.dumps(after[:0]))) == 0


@pytest.mark.parametrize(("name", "rows"), [("texts", TEXTS), ("images", [b"file", np.eye(2, 3, dtype=np.uint8)])])
def test_stored_raw_rows_keep_opening(name, rows):
    loaded = ju.load(Path(__file__).parent / "format_2" / name)
    assert plain(loaded.read()) == plain(rows)
    assert loaded.fingerprint.digest == {"texts": 0x0231D7BC2C0C0CFB, "images": 0x9704FC1FBDAC654E}[name]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a", None, "c"], "is missing"),
        (["a", np.nan, "c"], "is missing"),
        (pd.Series(["a", None, "c"], dtype="string"), "is missing"),
        (pa.array(["a", None, "c"]), "is missing"),
        (Records(["a", np.nan, "c"]), "is missing"),
        (Source(np.array(["a", None, "c"], object)), "is missing|is not valid"),
        (["a", 7, "c"], "of type int"),
        (["a", b"b", "c"], "an image, but the other rows are texts"),
        (Records(["a", b"b", "c"]), "an image, but the other rows are texts"),
        ([FILES[0], "cat.png", FILES[1]], r"a text, but .* pathlib\.Path"),
        (["a", "\ud800", "c"], "lone surrogate"),
        ([PIXELS[0], PIXELS[1] / 255, PIXELS[2]], "is float64"),
        ([PIXELS[0], np.zeros((3, 8, 8), np.uint8), PIXELS[2]], r"shape \(3, 8, 8\)"),
        ([PIXELS[0], Image.new("I;16", (2, 2)), PIXELS[2]], "more than 8 bits"),
        ([PIXELS[0], Image.open(io.BytesIO(FILES[0][:60])), PIXELS[2]], "cannot be decoded"),
    ],
)
def test_a_bad_row_is_refused_by_id(rows, message):
    with pytest.raises(ju.InputError, match=f"ids? 'v',.*({message})"):
        _ = ju.Dataset(rows, ids=list("uvw")).fingerprint


def test_raw_rows_are_refused_where_numbers_are_needed():
    texts, numbers = ju.Dataset(TEXTS, np.arange(7) % 2), ju.Dataset(np.eye(7), np.arange(7) % 2)
    recipe = ju.Recipe(lambda key: ju.nets.mlp([7, 2], key=key), optax.sgd(0.1), epochs=1, batch_size=4)
    network = ju.Model.from_fn(lambda weights, x: x @ weights, np.ones((7, 2), np.float32))
    for call in (
        lambda: ju.linear.fit(texts),
        lambda: ju.linear.fit(numbers).predict(TEXTS),
        lambda: ju.train(recipe, texts),
        lambda: ju.sisa.fit(recipe, texts, shards=2),
        lambda: network.logits(TEXTS),
        lambda: ju.unlearn(network, texts, ju.Request.rows([0])),
    ):
        with pytest.raises(ju.InputError, match="raw texts, but this model takes arrays"):
            call()
    for request, data, message in [
        (lambda: ju.Request.features([0]), texts, "no columns to revoke"),
        (lambda: ju.Request.corrections([0], x=[b"image"]), texts, "holds texts, but the corrected rows are images"),
        (lambda: ju.Request.corrections([0], x=["a"]), numbers, "holds numbers"),
        (lambda: ju.Request.corrections([0, 4], x=["a", None]), texts, "ids 4, is missing"),
    ]:
        with pytest.raises(ju.InputError, match=message):
            request().resolve(data)
    with pytest.raises(ju.InputError, match="must all hold numbers"):
        ju.Dataset({"text": TEXTS, "size": np.arange(7)})
