import json
import os
import shutil
import socket
import sys

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.datasets import load, tfds as reader

tfds = pytest.importorskip("tensorflow_datasets")
Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(256, size=(12, 4, 5, 3), dtype=np.uint8)
PIXELS[9] = PIXELS[0]
LABELS = np.arange(12) % 3


@pytest.fixture(scope="module", autouse=True)
def offline():
    """No connection, no look-up in the bucket and no download, even where TensorFlow is installed."""

    def refuse(*arguments, **options):
        pytest.fail("reached for the network")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", refuse)
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(tfds.core.utils.gcs_utils, "exists", refuse)
        patch.setattr(reader, "find_spec", lambda name: None)
        yield


def builder(root, name="squares", version="1.0.0", *, with_ids=False, salt=0, config=None):
    class Squares(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=each) for each in ("plain", "named") if config)

        def _info(self):
            features = {"image": tfds.features.Image(shape=(4, 5, 3)), "label": tfds.features.ClassLabel(num_classes=3)}
            features |= {"id": tfds.features.Text()} if with_ids else {}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(range(10)), "test": self._generate_examples(range(10, 12))}

        def _generate_examples(self, rows):
            for row in rows:
                extra = {"id": f"row_{row:02}"} if with_ids else {}
                # A Pillow image, because TFDS encodes an array with TensorFlow.
                yield row + salt, {"image": Image.fromarray(PIXELS[row]), "label": LABELS[row], **extra}

    Squares.name = name
    return Squares(data_dir=root, config=config, file_format="array_record")


@pytest.fixture(scope="module")
def root(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("tfds")
    for each in (builder(folder, version="9.0.0"), builder(folder, version="10.0.0", with_ids=True)):
        each.download_and_prepare()
    return folder


def test_the_newest_version_is_read_with_its_own_ids_in_their_order(root, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(root))
    data = load("squares")
    np.testing.assert_array_equal(data.x, PIXELS[:10], strict=True)
    assert (data.y.tolist(), data.ids.tolist()) == (LABELS[:10].tolist(), [f"row_{row:02}" for row in range(10)])
    np.testing.assert_array_equal(load("squares", "test").x, PIXELS[10:])


def test_a_data_source_is_streamed_with_the_labels_and_ids_of_its_records(root, tmp_path):
    source = builder(root, version="10.0.0", with_ids=True).as_data_source(split="train")
    after = ju.Request.rows(["row_00"]).resolve(ju.Dataset(source, y="label", ids="id")).after
    ju.save(after, tmp_path)
    data = ju.load(tmp_path, source=source)
    data = data[data.ids.argsort()]
    np.testing.assert_array_equal(data.read(), PIXELS[1:10], strict=True)
    assert data.y.tolist() == LABELS[1:10].tolist()


def test_a_name_without_a_config_means_the_default_one(tmp_path):
    builder(tmp_path, config="named", with_ids=True).download_and_prepare()
    with pytest.raises(ju.InputError, match=r"not prepared.*'squares/named:1\.0\.0'"):
        load("squares", data_dir=tmp_path)
    builder(tmp_path, config="plain").download_and_prepare()
    assert [load(name, data_dir=tmp_path).ids[0] for name in ("squares", "squares:1.0.0", "squares/named")] == [
        0,
        0,
        "row_00",
    ]


def test_ids_do_not_depend_on_how_preparation_shuffled(root, tmp_path):
    builder(tmp_path, salt=100).download_and_prepare()
    folders = (root / "squares" / "9.0.0", tmp_path / "squares" / "1.0.0")
    stored = [[row["label"] for row in tfds.builder_from_directory(each).as_data_source("train")] for each in folders]
    assert stored[0] != stored[1]
    ours, theirs = load("squares:9.0.0", data_dir=root), load("squares", data_dir=tmp_path)
    np.testing.assert_array_equal(ours.x, theirs.x)
    assert ours.ids.tolist() == theirs.ids.tolist() == list(range(10))
    pairs = [sorted(zip(map(bytes, x), y, strict=True)) for x, y in [(ours.x, ours.y), (PIXELS[:10], LABELS[:10])]]
    assert pairs[0] == pairs[1]


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        ("sqaures", "train", "not prepared.*'squares:10.0.0', 'squares:9.0.0'"),
        ("squares:2.0.0", "train", "not prepared"),
        ("somebody:squares", "train", "must look like"),
        ("../squares", "train", "must look like"),
        ("squares", "tset", "Did you mean 'test'"),
    ],
)
def test_unknown_names_are_settled_offline(root, name, split, message):
    with pytest.raises(ju.InputError, match=message):
        load(name, split, data_dir=root)


def test_a_standard_set_is_prepared_once_and_says_when_that_needs_tensorflow(tmp_path, monkeypatch):
    with pytest.raises(ju.UnsupportedError, match="preparing it needs TensorFlow"):
        load("cifar10", data_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "find_spec", lambda name: name)
        patch.setattr(tfds, "builder", lambda name, data_dir, file_format: builder(data_dir, name))
        assert len(load("cifar10", data_dir=tmp_path)) == 10
    assert len(load("cifar10", "test", data_dir=tmp_path)) == 2


def test_damaged_and_tfrecord_sets_are_explained(root, tmp_path):
    folder = shutil.copytree(root / "squares" / "9.0.0", tmp_path / "squares" / "9.0.0")
    (shard,) = folder.glob("*train*")
    shard.write_bytes(shard.read_bytes()[:200])
    with pytest.raises(ju.InputError, match="prepare the set again"):
        load("squares", data_dir=tmp_path)
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(ju.UnsupportedError, match="TFRecord format, and reading that needs TensorFlow"):
        load("squares", data_dir=tmp_path)


def test_a_missing_extra_names_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ju.UnsupportedError, match=r"pip install .*\[tfds\]"):
        load("mnist", data_dir=tmp_path)


def test_tensorflow_is_told_not_to_reserve_the_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    with pytest.raises(ju.InputError, match="not prepared"):
        load("squares", data_dir=tmp_path)
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
