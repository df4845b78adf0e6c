"""A small network's first request is mostly compiling."""

import re
from collections import Counter

import jax

import jaxunlearn as ju


def test_a_first_request_compiles_the_network_once_for_each_job(mlp, data, validation, caplog):
    # A function that no other test has compiled.
    model = ju.Model.from_fn(lambda params, x: mlp.apply(params, mlp.state, x)[0], mlp.params)
    with jax.log_compiles():
        result = ju.unlearn(model, data, ju.Request.classes([0]), validation=validation)
    compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    # These do not depend on the function, so another test may have compiled them.
    for name in ("_start", "stage", "_threefry_seed", "convert_element_type"):
        del compiled[name]
    assert result.status == "ok"
    assert compiled == {"_add_reach": 1, "_score": 1, "_advance": 1, "_features": 1}
