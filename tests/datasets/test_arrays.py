import io
import zipfile

import numpy as np
import pytest
import scipy.sparse

import jaxunlearn as ju
from jaxunlearn.datasets.arrays import read_array

X = np.array([[0.0, 1.5, 0.0], [2.0, 0.0, 3.0]])


def test_dense_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "one.npz", X)
    np.savez_compressed(tmp_path / "two.npz", y=[1, 2], x=X)
    for name in ("x.npy", "one.npz", "two.npz:x"):
        np.testing.assert_array_equal(read_array(tmp_path / name), X)
    with pytest.raises(ju.InputError, match=r"2 arrays: 'y', 'x'.*two.npz:NAME"):
        read_array(tmp_path / "two.npz")
    with pytest.raises(ju.InputError, match="no array 'X'"):
        read_array(tmp_path / "two.npz:X")


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_sparse_files_stay_sparse(tmp_path, form):
    scipy.sparse.save_npz(tmp_path / "x.npz", form(X))
    np.testing.assert_array_equal(read_array(tmp_path / "x.npz").toarray(), X)


def test_objects_are_not_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], dtype=object))
    with pytest.raises(ju.InputError, match="Python objects"):
        read_array(tmp_path / "x.npy")


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_missing_and_truncated_files(tmp_path, save, name):
    path = tmp_path / name
    with pytest.raises(ju.InputError, match="No such file"):
        read_array(path)
    save(path, X)
    for keep in (-10, 0):
        path.write_bytes(path.read_bytes()[:keep])
        with pytest.raises(ju.InputError, match="not a whole"):
            read_array(path)


def claiming(shape, descr="<f8"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + X.tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (claiming((10**9, 1000)), "needs 8,000,000,000,000 bytes, but it holds 48"),
        (claiming((10**9, 0)), "1,000,000,000 rows with nothing in them"),
        (claiming((10**9,), "<U0"), "1,000,000,000 rows with nothing in them"),
        (b"\x93NUMPY\x01\x00\x10\x27" + b"(" * 10_000, "not a whole"),
    ],
    ids=["rows", "no columns", "no characters", "brackets"],
)
def test_a_header_is_not_taken_on_trust(tmp_path, content, message):
    (tmp_path / "x.npy").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", content)
    for read, name in [(read_array, "x.npy"), (read_array, "x.npz"), (ju.datasets.read_npz, "x.npz")]:
        with pytest.raises(ju.InputError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize("shape", [(10**12, 3), (2, 10**12)])
def test_a_sparse_shape_must_be_in_proportion(tmp_path, shape):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.coo_array(([1.0], ([0], [0])), shape=shape))
    with pytest.raises(ju.InputError, match="over the limit of 16,777,216 a side"):
        read_array(tmp_path / "x.npz")


def test_only_a_compressed_array_has_a_limit_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxunlearn.datasets.arrays._MOST_UNPACKED_BYTES", 5000)
    np.savez(tmp_path / "plain.npz", np.zeros(1000))
    np.savez_compressed(tmp_path / "packed.npz", np.zeros(1000))
    assert len(read_array(tmp_path / "plain.npz")) == 1000
    with pytest.raises(ju.InputError, match="over the limit of 5,000"):
        read_array(tmp_path / "packed.npz")
