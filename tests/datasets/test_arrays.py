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
