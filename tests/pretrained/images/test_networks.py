"""Tiny random checkpoints, against transformers and timm."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from jaxunlearn.pretrained.images.resnet import ResNetConfig
from tests.pretrained.images.samples import encoded, odd_images, pixels

SMALL = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
BIT = {"size": {"shortest_edge": 29}, "crop_size": {"height": 22, "width": 27}}
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", {"image_size": [16, 24], "patch_size": 8, "intermediate_size": 20}),
    "dinov2": ("Dinov2Model", {"image_size": 25, "patch_size": 5}),
    "gated": ("Dinov2ForImageClassification", {"image_size": 8, "patch_size": 4, "use_swiglu_ffn": True}),
}


@pytest.fixture(scope="module")
def torch(peer):
    return peer("torch")


def saved_transformer(torch, transformers, folder, name):
    kind, settings = getattr(transformers, TRANSFORMERS[name][0]), TRANSFORMERS[name][1]
    torch.manual_seed(0)
    model = kind(kind.config_class(**SMALL, **settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0, 0.4)  # biases and scales start at values that would hide a mix-up
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 24}}
    processor = processor if name == "vit" else {"image_processor_type": "BitImageProcessor", **BIT}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.base_model


def saved_resnet(torch, timm, folder, architecture, changes):
    """Returns timm's features of the odd images."""
    arguments = {"layers": [1, 2, 1, 1], "channels": [4, 4, 6, 8]}
    settings = {"input_size": [3, 36, 36], "crop_pct": 0.9, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.25]} | changes
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=3, **arguments).requires_grad_(False)
    for value in model.state_dict().values():
        if value.ndim == 1:
            value.uniform_(0.3, 1)
    save_file({name: value.numpy() for name, value in model.state_dict().items()}, folder / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
    model.reset_classifier(0)
    return model.eval()(torch.stack([transform(image) for image in odd_images()])).numpy()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_written_back(encoder, folder, root, head):
    stored, written = load_file(folder / "model.safetensors"), encoder.backbone.weight_map.write(encoder.weights)
    own = {name.removeprefix(root): value for name, value in stored.items() if not name.startswith(head)}
    np.testing.assert_equal(written, {name: value for name, value in own.items() if value.dtype != np.int64})


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_has_the_features_of_transformers(torch, transformers, tmp_path, name):
    model, images = saved_transformer(torch, transformers, tmp_path, name), odd_images()
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert processor.backend == "torchvision"
    if name != "vit":  # whose processor takes only RGB
        images += [Image.fromarray(pixels(30, 40, 4)), Image.fromarray(pixels(30, 40))]
    hidden = model(**processor(images, return_tensors="pt")).last_hidden_state
    encoder = ju.pretrained.load(tmp_path)
    np.testing.assert_allclose(encoder.embed(images), hidden[:, 0], atol=2e-5)
    assert_written_back(encoder, tmp_path, f"{model.config.model_type}.", "classifier")
    if name == "vit":
        means = ju.pretrained.load(tmp_path, pooling="mean").embed(images)
        np.testing.assert_allclose(means, hidden[:, 1:].mean(1), atol=2e-5)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("resnet18", {}),
        ("resnet10t", {"crop_mode": "squash", "input_size": [3, 30, 44]}),
        ("resnet50s", {"crop_pct": 1.0}),
        ("resnet26d", {"interpolation": "lanczos"}),
        ("wide_resnet50_2", {"interpolation": "bilinear", "crop_pct": 0.875}),
    ],
)
def test_a_resnet_has_the_features_of_timm(torch, peer, tmp_path, architecture, settings):
    expected, encoder = (
        saved_resnet(torch, peer("timm"), tmp_path, architecture, settings),
        ju.pretrained.load(tmp_path),
    )
    assert expected.std(0).max() > 0.01
    np.testing.assert_allclose(encoder.embed(odd_images()), expected, 1e-5, 2e-5)
    assert_written_back(encoder, tmp_path, "", "fc.")


@pytest.mark.parametrize("name", ["resnet14t", "resnet34", "resnet50", "resnet101c", "resnet152s", "resnet200d"])
def test_a_name_gives_the_weights_that_it_has_in_timm(torch, peer, name):
    with torch.device("meta"):
        theirs = peer("timm").create_model(name, num_classes=0)
    config = ResNetConfig.read({"architecture": name})
    stages = [getattr(theirs, f"layer{number}") for number in (1, 2, 3, 4)]
    assert config.layers == tuple(map(len, stages))
    assert config.outputs == tuple(
        stage[0].downsample[-1].num_features if stage[0].downsample else 64 for stage in stages
    )
    assert config.stem == tuple(part.out_channels for part in theirs.conv1.modules() if hasattr(part, "out_channels"))


def test_an_image_has_the_same_bits_in_any_form_and_company(resnet_folder, tmp_path):
    encoder, rows = ju.pretrained.load(resnet_folder), pixels(45, 20, 30, 3)
    features = encoder.embed(rows)
    (tmp_path / "one.png").write_bytes(content := encoded(Image.fromarray(rows[41])))
    forms = [rows[41], content, tmp_path / "one.png", Image.fromarray(rows[41])]
    np.testing.assert_array_equal(encoder.embed([*odd_images(), *forms])[-4:], features[[41] * 4])
    for copy in (pickle.loads(pickle.dumps(encoder)), type(encoder).restore(*encoder.export())):
        np.testing.assert_array_equal(copy.embed(rows[::-1]), features[::-1])


def test_a_bad_image_is_named_by_its_id(resnet_folder):
    encoder, whole = ju.pretrained.load(resnet_folder), encoded(odd_images()[0], "JPEG")
    with pytest.raises(ju.InputError, match=r"'cut'.* is a damaged image"):
        encoder.embed(ju.Dataset([whole, whole[:-300]], ids=["whole", "cut"]))
    for rows, remedy in [
        (np.ones((2, 8, 8, 3), np.float32), "Pass uint8"),
        (pixels(2, 3, 8, 8), "channels last"),
        (pixels(8, 8, 3), "single image in a list"),
        (["cat.png"], "pathlib.Path"),
    ]:
        with pytest.raises(ju.InputError, match=remedy):
            encoder.embed(rows)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architecture": "resnext50_32x4d"}, "resnext50_32x4d"),
        ({"architecture": "resnet50_gn"}, "resnet50_gn"),
        ({"architecture": "vit_base_patch16_224"}, "vit_base_patch16_224"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer"),
        ({"model_args": {"output_stride": 8}}, "output_stride"),
        ({"global_pool": "max"}, "global_pool"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "padding"),
        ({"pretrained_cfg": {"input_size": [1, 36, 36]}}, "input_size"),
    ],
)
def test_other_resnets_are_refused_by_name(resnet_folder, tmp_path, changes, named):
    edit(shutil.copytree(resnet_folder, tmp_path / "copy") / "config.json", **changes)
    with pytest.raises(ju.UnsupportedError, match=named):
        ju.pretrained.load(tmp_path / "copy")


def test_options_for_other_kinds_are_refused(resnet_folder):
    for option in ({"pooling": "cls"}, {"max_tokens": 8}):
        with pytest.raises(ju.InputError, match=next(iter(option))):
            ju.pretrained.load(resnet_folder, **option)


def test_a_transformer_needs_a_preprocessing_that_fits(torch, transformers, tmp_path):
    saved_transformer(torch, transformers, tmp_path, "vit")
    whole = (file := tmp_path / "preprocessor_config.json").read_text()
    for changes, named in [
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ({"resample": 1}, "resample"),
        ({"do_resize": False}, "do_resize"),
        ({"size": {"shortest_edge": 16, "longest_edge": 24}}, "longest_edge"),
        ({"size": 32}, r"gives \(32, 32\)"),
        ({"image_std": [1, 0, 1]}, "standard deviation"),
    ]:
        file.write_text(whole)
        edit(file, **changes)
        with pytest.raises(ju.UnlearningError, match=named):
            ju.pretrained.load(tmp_path)
    file.unlink()
    with pytest.raises(ju.StorageError, match=r"no preprocessor_config\.json"):
        ju.pretrained.load(tmp_path)
