"""Classifiers come from, and go back to, transformers, PEFT and timm with the same logits."""

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from benchmarks.random_encoder import write_text_encoder
from tests.pretrained.images.samples import odd_images
from tests.pretrained.images.test_networks import saved_resnet, saved_transformer
from tests.pretrained.tuned.rows import CLASSES, shaken

TEXTS = ["", "My card is lost!", "中文 и", "the bad film, " * 40]


def their_logits(transformers, model, folder):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    return model.eval()(**inputs).logits.detach().numpy()


def assert_close(ours, theirs):
    assert np.ptp(theirs, axis=0).max() > 0.01
    np.testing.assert_allclose(ours, theirs, 1e-5, 3e-5)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_an_adapter_loads_in_peft_and_merged_in_transformers(family, transformers, peer, tmp_path):
    base, auto = write_text_encoder(tmp_path / "base", family), transformers.AutoModelForSequenceClassification
    model = shaken(ju.pretrained.classifier(base, classes=CLASSES, lora_rank=2, max_tokens=20))
    ours = model.logits(TEXTS)

    ju.pretrained.save(model, folder := tmp_path / "adapter")
    assert not (folder / "model.safetensors").exists()
    plain = auto.from_pretrained(base, config=transformers.AutoConfig.from_pretrained(folder))
    assert_close(ours, their_logits(transformers, peer("peft").PeftModel.from_pretrained(plain, folder), folder))
    np.testing.assert_array_equal(ju.pretrained.classifier(folder).logits(TEXTS), ours)

    ju.pretrained.save(model, folder := tmp_path / "merged", merge=True)
    theirs, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(ours, their_logits(transformers, theirs, folder))

    theirs.save_pretrained(folder)
    back = ju.pretrained.classifier(folder)
    assert_close(back.logits(TEXTS), ours)
    assert back.predict(TEXTS).tolist() == [theirs.config.id2label[at] for at in ours.argmax(1)]
    assert back.classes.tolist() == CLASSES


@pytest.mark.parametrize("name", ["vit", "gated"])
def test_an_image_transformer_goes_in_and_out(name, transformers, peer, tmp_path):
    torch, auto = peer("torch"), transformers.AutoModelForImageClassification
    saved_transformer(torch, transformers, base := tmp_path / "base", name)
    model, images = ju.pretrained.classifier(base, lora_rank=2), odd_images()
    pixels = torch.tensor(
        np.array(model.reader.backbone.preprocessing.normalised(model.inputs(ju.Dataset(images).read())))
    )

    def logits(theirs):
        return theirs.eval()(pixel_values=pixels.permute(0, 3, 1, 2)).logits.detach().numpy()

    assert_close(model.logits(images), logits(auto.from_pretrained(base)))
    ours = (model := shaken(model)).logits(images)
    ju.pretrained.save(model, tmp_path / "merged")
    assert_close(ours, logits(auto.from_pretrained(tmp_path / "merged")))
    assert (tmp_path / "merged/preprocessor_config.json").read_text() == (base / "preprocessor_config.json").read_text()
    with pytest.raises(ju.UnsupportedError, match="image models"):
        ju.pretrained.save(model, tmp_path / "adapter", merge=False)


def test_a_resnet_trains_and_goes_back_to_timm(peer, tmp_path):
    timm = pytest.importorskip("timm")
    saved_resnet(torch := peer("torch"), timm, tmp_path, "resnet10t", {})
    start, images = ju.pretrained.classifier(tmp_path, classes=CLASSES[:2]), odd_images()
    recipe = ju.Recipe(lambda key: start, optax.sgd(0.1), epochs=2, batch_size=8)
    model = ju.train(recipe, ju.Dataset(images, CLASSES[:2] * 3))
    assert not jax.tree.all(jax.tree.map(np.array_equal, model.state, start.state))
    ju.pretrained.save(model, folder := tmp_path / "tuned")
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    assert_close(model.logits(images), theirs(torch.stack(list(map(transform, images)))).detach().numpy())
    assert theirs.pretrained_cfg["label_names"] == CLASSES[:2]
    np.testing.assert_array_equal(ju.pretrained.classifier(folder).predict(images), model.predict(images))
    with pytest.raises(ju.UnsupportedError, match="ResNet"):
        ju.pretrained.classifier(folder, lora_rank=2)
