"""The regular expressions of an adapter's settings cannot hold up a load."""

import pytest

import jaxunlearn as ju
from jaxunlearn.hub import patterns
from jaxunlearn.hub.adapter import adapted_layers

NAMES = ["model.language_model.layers.10.self_attn.q_proj", "model.language_model.layers.10.mlp.up_proj"]
SETTINGS = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
ENDLESS = r"(.|..|.)+(.|\w)+\d{3}"


@pytest.mark.parametrize(
    "change",
    [
        {"target_modules": ENDLESS},
        {"exclude_modules": ENDLESS},
        {"rank_pattern": {ENDLESS: 2}},
        {"layers_pattern": ENDLESS, "layers_to_transform": [10]},
        {"target_modules": "((a{999}){999}){999}"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_pattern_that_would_not_end_is_refused(monkeypatch, change):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.1)
    with pytest.raises(ju.StorageError, match="over the limit"):
        adapted_layers(SETTINGS | change, NAMES)


def test_a_pattern_with_many_repeats_is_served():
    targets = r"(?:.*?(?:language|text).*?(?:self_attn|ffn).*?(?:q_proj|k_proj).*?)|(?:\bmodel\.layers\.[\d]{1,}\.mlp)"
    assert adapted_layers(SETTINGS | {"target_modules": targets}, NAMES) == {NAMES[0]: (4, 2.0)}
