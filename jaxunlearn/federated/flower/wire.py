"""Our messages as Flower's: a JSON header, and the bare bytes of each array that it lists. Nothing is unpickled."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flwr.common import Code, FitIns, FitRes, Parameters, Scalar, Status

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, listed, require_choice
from jaxunlearn.core.history import History
from jaxunlearn.core.limits import parsed
from jaxunlearn.federated.messages import Instruction, Query, Reply, Round, Statistics, Update
from jaxunlearn.federated.model import FederatedModel, Pruned, record_of, with_record
from jaxunlearn.federated.weights import leaves_of, mismatched, weights_of, with_weights

OK = Status(Code.OK, "")
_VERSION = 1
_TASKS: dict[str, Any] = {"Round": Round, "Survey": Query}
_ACTIVATIONS = "activations/"


def encode_instruction(ins: Instruction) -> FitIns:
    header = {
        "kind": "Round" if isinstance(ins.task, Round) else "Survey",
        "task": ins.task._asdict(),
        "pruned": record_of(ins.model).pruned,
        "revoked": ins.model.revoked,
        "schema": ins.model.history.schema,
    }
    return FitIns(*_packed(header, _arrays(ins.model)))


def decode_instruction(message: FitIns, like: FederatedModel) -> tuple[FederatedModel, Round | Query]:
    """The server's model, in the client's own network `like`, and what to do with it."""
    header, arrays = _unpacked(message.parameters, message.config)
    if differing := mismatched(_arrays(like), arrays):
        raise InputError(
            f"The server's network is not the one that this client's recipe builds: they differ in "
            f"{listed(differing)}. Build both in the same way."
        )
    history = History(revoked=tuple(header["revoked"])).reading(Schema.from_json(header["schema"]))
    model = with_record(like.replace(history=history), pruned=[Pruned(*each) for each in header["pruned"]])
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in header["task"].items()}
    return with_weights(model, arrays), _TASKS[header["kind"]](**fields)


def encode_reply(reply: Reply) -> FitRes:
    header: dict[str, Any] = {"kind": type(reply).__name__, "client": reply.client}
    if isinstance(reply, Update):
        header["rows"], arrays = reply.rows, reply.weights
    else:
        header["inputs"] = jax.tree.map(lambda part: [part.dtype.name, *part.shape[1:]], reply.inputs)
        arrays = {"rows": reply.rows.astype(np.int64), "correct": reply.correct.astype(np.int64)}
        arrays |= {_ACTIVATIONS + layer: means for layer, means in reply.activations.items()}
    parameters, metrics = _packed(header, arrays)
    return FitRes(OK, parameters, int(np.sum(reply.rows)), metrics)


def decode_reply(message: FitRes) -> Reply:
    """Bytes that are not a reply can raise any error."""
    header, arrays = _unpacked(message.parameters, message.metrics)
    require_choice("Its kind", header["kind"], ("Update", "Statistics"))
    if header["kind"] == "Update":
        return Update(header["client"], float(header["rows"]), arrays)
    # Signed, so that more right answers than rows leave a negative difference.
    rows, correct = (arrays.pop(name).astype(np.int64, casting="safe") for name in ("rows", "correct"))
    activations = {name.removeprefix(_ACTIVATIONS): means for name, means in arrays.items()}
    return Statistics(header["client"], rows, correct, activations, _no_rows(header["inputs"]))


def encode_columns(schema: Schema) -> str:
    return json.dumps([schema.x, schema.y])


def decode_columns(text: Any) -> Schema:
    """Text that `encode_columns` did not write can raise any error."""
    x, y = (None if names is None else tuple(map(str, names)) for names in parsed(text))
    return Schema(x, y)


def _arrays(model: FederatedModel) -> dict[str, np.ndarray]:
    """With the integers too. Training leaves those alone, but they may have been drawn from the server's seed."""
    return weights_of(model) | {
        path: np.asarray(leaf)
        for path, leaf in leaves_of(model).items()
        if any(jnp.issubdtype(jnp.result_type(leaf), kind) for kind in (jnp.integer, jnp.bool_))
    }


def _no_rows(form: Any) -> Batch:
    if isinstance(form, dict):
        return {name: _no_rows(part) for name, part in form.items()}
    if not isinstance(form[0], str):
        return tuple(map(_no_rows, form))
    dtype, *shape = form
    return np.zeros((0, *shape), np.dtype(dtype))


def _packed(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Parameters, dict[str, Scalar]]:
    table = [[name, values.dtype.str, values.shape] for name, values in arrays.items()]
    text = json.dumps({"version": _VERSION, **header, "arrays": table}, default=lambda number: number.item())
    return Parameters([values.tobytes() for values in arrays.values()], "jaxunlearn"), {"header": text}


def _unpacked(parameters: Parameters, fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    header = parsed(fields["header"])
    if header["version"] != _VERSION:
        raise InputError(f"The message has format {header['version']!r}, not {_VERSION}. Use one jaxunlearn version.")
    return header, {
        str(name): np.frombuffer(raw, np.dtype(str(dtype))).reshape(shape)
        for (name, dtype, shape), raw in zip(header["arrays"], parameters.tensors, strict=True)
    }
