import gzip
import io
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.datasets import images, read_idx, read_npz, read_parquet

PIXELS = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
GREY, LABELS = PIXELS[..., 0], np.array([2, 0, 1, 2])
IDX_IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 4, 5, 6) + GREY.tobytes()
IDX_LABELS = b"\0\0\x08\x01\0\0\0\x04\x02\x00\x01\x02"


def assert_holds(data, pixels, labels=LABELS):
    np.testing.assert_array_equal(data.x, pixels, strict=True)
    assert data.y.tolist() == list(labels)


def idx(folder, pixels=IDX_IMAGES, labels=IDX_LABELS):
    (folder / "images").write_bytes(pixels)
    (folder / "labels").write_bytes(labels)
    return read_idx(folder / "images", str(folder / "labels"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_are_read_packed_or_not(tmp_path, pack):
    assert_holds(idx(tmp_path, pack(IDX_IMAGES), pack(IDX_LABELS)), GREY[..., None])


def test_wide_idx_labels_are_big_endian(tmp_path):
    labels = b"\0\0\x0b\x01\0\0\0\x04" + struct.pack(">4h", 1, 256, 2, 300)
    assert idx(tmp_path, labels=labels).y.tolist() == [1, 256, 2, 300]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_file_cut_anywhere_is_refused(tmp_path, pack):
    whole = pack(IDX_IMAGES)
    for length in range(len(whole)):
        with pytest.raises(ju.InputError, match="images"):
            idx(tmp_path, whole[:length])


@pytest.mark.parametrize(
    ("pixels", "labels", "message"),
    [
        (IDX_LABELS, IDX_IMAGES, "images first"),
        (IDX_IMAGES + b"\0", IDX_LABELS, "but has more"),
        (IDX_IMAGES, b"\0\0\x08\x01\0\0\0\x01\x02", "4 images need one label each"),
        (b"<html>Not found</html>", IDX_LABELS, "not an IDX file"),
        (b"\0\0\x08\x03" + b"\xff" * 12, IDX_LABELS, "over the limit"),
        (gzip.compress(IDX_IMAGES)[:-8] + bytes(8), IDX_LABELS, "damaged"),
    ],
    ids=["swapped", "excess", "counts", "html", "huge", "checksum"],
)
def test_odd_idx_files_are_explained(tmp_path, pixels, labels, message):
    with pytest.raises(ju.InputError, match=message):
        idx(tmp_path, pixels, labels)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_header_allocates_nothing(tmp_path, pack):
    tracemalloc.start()
    try:
        with pytest.raises(ju.InputError, match="but has only 120"):
            idx(tmp_path, pack(IDX_IMAGES[:4] + struct.pack(">3I", 10**6, 28, 28) + GREY.tobytes()))
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_an_npz_gives_the_named_arrays(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", pictures=PIXELS.astype(int), y=LABELS[:, None] * 1.0, who=list("abab"))
    data = read_npz(tmp_path / "a.npz", x="pictures", subjects="who")
    assert_holds(data, PIXELS)
    assert (data.y.dtype, data.subjects.tolist()) == (np.int64, list("abab"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS / 255}, "float64, not integers"),
        ({"x": PIXELS.astype(int) + 200}, "0 to 255"),
        ({"x": PIXELS.transpose(0, 3, 1, 2)}, "transpose"),
        ({"x": PIXELS.reshape(4, -1)}, "Reshape"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no images"),
        ({"y": np.eye(3)[LABELS]}, "one-hot"),
        ({"y": [0, 1, -1, 2]}, "row 2 has the label -1"),
        ({"y": [0, 1, 10**9, 2]}, "row 2 has the label 1,000,000,000, over the limit"),
        ({"y": [0, np.nan, 1, 2]}, "row 1 has the label nan"),
        ({"y": np.array([{}, 1, 2, 3])}, "Python objects"),
    ],
)
def test_odd_arrays_are_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **{"x": PIXELS, "y": LABELS, **arrays})
    with pytest.raises(ju.InputError, match=rf"a\.npz.*{message}"):
        read_npz(tmp_path / "a.npz")


def encoded(pixels, mode=None):
    image, file = pytest.importorskip("PIL.Image").fromarray(pixels), io.BytesIO()
    (image.quantize() if mode == "P" else image).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def parquet(tmp_path):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(options=None, **columns):
        usual = {"img": [{"bytes": encoded(each), "path": None} for each in PIXELS], "label": LABELS}
        writer.write_table(arrow.table(usual | columns), tmp_path / "a.parquet", row_group_size=3, **options or {})
        return tmp_path / "a.parquet"

    return write


def test_parquet_structs_are_decoded_in_order(parquet):
    data = read_parquet(parquet(name=list("wxyz")), ids="name")
    assert_holds(data, PIXELS)
    assert data.ids.tolist() == list("wxyz")


def test_grey_and_palette_images_join_colour_ones(parquet):
    files = [encoded(GREY[0]), encoded(PIXELS[1], "P"), encoded(GREY[2]), encoded(PIXELS[3])]
    expected = PIXELS.copy()
    expected[::2] = GREY[::2, ..., None]
    assert_holds(read_parquet(parquet(img=files, label=list("abca"))), expected, "abca")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: None, "row 3 has no image bytes"),
        (lambda: b"text", "row 3: it is not one of PNG"),
        (lambda: encoded(PIXELS[0])[:80], "row 3: .*truncated"),
        (lambda: encoded(PIXELS[0, :4]), r"row 3 has shape \(4, 6, 3\)"),
        (lambda: encoded(GREY[0].astype(np.uint16) * 200), "row 3 has uint16"),
    ],
)
def test_an_odd_image_is_named_by_row(parquet, last, message):
    with pytest.raises(ju.InputError, match=message):
        read_parquet(parquet(img=[*map(encoded, PIXELS[:3]), last()]))


@pytest.mark.parametrize(
    ("columns", "names", "message"),
    [
        ({}, {"y": "labels"}, "Did you mean 'label'"),
        ({}, {"x": "label"}, "no image files in 'label'"),
        ({"mask": [b""] * 4}, {}, "'img', 'mask'. Name one"),
        ({"label": [0, None, 1, 2]}, {}, "row 1 has None"),
        ({"label": ["a", "b" * 1025, "a", "a"]}, {}, "row 1 has 1,025 characters"),
        ({"label": [[0]] * 4}, {}, "holds list"),
    ],
)
def test_odd_parquet_columns_are_explained(parquet, columns, names, message):
    with pytest.raises(ju.InputError, match=message):
        read_parquet(parquet(**columns), **names)


def test_an_image_is_measured_before_it_is_decoded(parquet):
    header = b"IHDR" + struct.pack(">2I5B", 9000, 9000, 8, 2, 0, 0, 0)
    png = encoded(PIXELS[0])
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    with pytest.raises(ju.InputError, match="unpacks to 24,300,000,000 bytes"):
        read_parquet(parquet(img=[png] * 100, label=[0] * 100))


def test_a_file_that_is_repeated_in_every_row_counts_in_each(parquet, monkeypatch):
    monkeypatch.setattr(images, "MOST_BYTES", 10**5)
    with pytest.raises(ju.InputError, match="over the limit of 100,000"):
        read_parquet(parquet(img=[encoded(PIXELS[0]) + bytes(30_000)] * 4, label=LABELS))


def test_a_changed_page_fails_its_checksum(parquet):
    path = parquet({"compression": "none", "write_page_checksum": True, "write_statistics": False}, label=LABELS + 4242)
    path.write_bytes(path.read_bytes().replace(struct.pack("<q", 4243), struct.pack("<q", 4242)))
    with pytest.raises(ju.InputError, match="checksum"):
        read_parquet(path)


def test_cut_missing_remote_and_oversized_files_are_refused(parquet, tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=LABELS)
    monkeypatch.setattr(images, "MOST_BYTES", PIXELS.size - 1)
    for read, path in [(read_parquet, parquet()), (read_npz, tmp_path / "a.npz")]:
        with pytest.raises(ju.InputError, match="over the limit"):
            read(path)
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(ju.InputError, match="not a whole"):
            read(path)
        with pytest.raises(ju.InputError, match="Check the path"):
            read(tmp_path / "absent")
        with pytest.raises(ju.InputError, match="on this machine"):
            read(path.as_uri())


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ju.UnsupportedError, match=r"pip install .*\[parquet\]"):
        read_parquet("a.parquet")
