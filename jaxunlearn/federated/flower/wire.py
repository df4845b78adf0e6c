"""Our messages as Flower's: a JSON header, and the bare bytes of the arrays that it lists. Nothing is unpickled."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, listed, require_choice
from jaxunlearn.core.history import History
from jaxunlearn.core.limits import parsed
from jaxunlearn.federated.messages import Instruction, Query, Reply, Round, Statistics, Update
from jaxunlearn.federated.model import FederatedModel, Pruned, record_of, with_record
from jaxunlearn.federated.weights import leaves_of, mismatched, weights_of, with_weights

# Flower's message types.
TRAIN, SURVEY = "train", "evaluate"
COLUMNS, REQUEST, FAREWELL = "query.columns", "query.request", "query.farewell"

_VERSION = 2
_TASKS: dict[str, Any] = {"Round": Round, "Survey": Query}
_ACTIVATIONS = "activations/"


class Packet(NamedTuple):
    """The arrays are one run of bytes, since Flower makes two calls for each of its own."""

    header: dict[str, Any]
    data: bytes = b""

    @classmethod
    def of(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Packet":
        table = [[name, values.dtype.str, values.shape] for name, values in arrays.items()]
        return cls({**header, "arrays": table}, b"".join(values.tobytes() for values in arrays.values()))

    def arrays(self) -> dict[str, np.ndarray]:
        found, start = {}, 0
        for name, dtype, shape in self.header["arrays"]:
            found[str(name)] = np.frombuffer(self.data, np.dtype(str(dtype)), math.prod(shape), start).reshape(shape)
            start += found[str(name)].nbytes
        if start != len(self.data):
            raise InputError(f"The message lists {start} bytes of arrays, and has {len(self.data)}.")
        return found


def as_json(value: Any) -> str:
    return json.dumps(value, default=lambda number: number.item())


def to_content(packet: Packet) -> RecordDict:
    content = RecordDict({"header": ConfigRecord({"json": as_json({"version": _VERSION, **packet.header})})})
    if packet.data:
        content["arrays"] = ArrayRecord({"bytes": Array("uint8", (len(packet.data),), "raw", packet.data)})
    return content


def from_content(content: Any) -> Packet:
    """Content that `to_content` did not make can raise any error."""
    header = parsed(content["header"]["json"])
    if (version := header.pop("version")) != _VERSION:
        raise InputError(f"The message has format {version!r}, not {_VERSION}. Use one jaxunlearn version.")
    return Packet(header, content["arrays"]["bytes"].data if "arrays" in content else b"")


def addressed(client: str, **fields: Any) -> RecordDict:
    """A message without arrays."""
    return to_content(Packet({"client": client, **fields}))


def encode_instruction(ins: Instruction) -> dict[str, RecordDict]:
    """For each client. It learns of no tickets but its own."""
    record = record_of(ins.model)
    shared = {
        "kind": "Round" if isinstance(ins.task, Round) else "Survey",
        "task": ins.task._asdict(),
        "pruned": record.pruned,
        "revoked": ins.model.revoked,
        "schema": ins.model.history.schema,
    }
    header, data = Packet.of(shared, _arrays(ins.model))
    own = {name: [ticket for client, ticket in record.erasures if client == name] for name in ins.clients}
    return {name: to_content(Packet(header | {"client": name, "tickets": own[name]}, data)) for name in own}


def decode_instruction(packet: Packet, like: FederatedModel) -> tuple[FederatedModel, Round | Query]:
    """The server's model, in the client's own network `like`, and what to do with it."""
    header, arrays = packet.header, packet.arrays()
    if differing := mismatched(_arrays(like), arrays):
        raise InputError(
            f"The server's network is not the one that this client's recipe builds: they differ in "
            f"{listed(differing)}. Build both in the same way."
        )
    history = History(revoked=tuple(header["revoked"])).reading(Schema.from_json(header["schema"]))
    model = with_record(like.replace(history=history), pruned=[Pruned(*each) for each in header["pruned"]])
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in header["task"].items()}
    return with_weights(model, arrays), _TASKS[header["kind"]](**fields)


def encode_reply(reply: Reply) -> Packet:
    header: dict[str, Any] = {"kind": type(reply).__name__, "client": reply.client}
    if isinstance(reply, Update):
        header["rows"], arrays = reply.rows, reply.weights
    else:
        header["inputs"] = jax.tree.map(lambda part: [part.dtype.name, *part.shape[1:]], reply.inputs)
        arrays = {"rows": reply.rows.astype(np.int64), "correct": reply.correct.astype(np.int64)}
        arrays |= {_ACTIVATIONS + layer: means for layer, means in reply.activations.items()}
    return Packet.of(header, arrays)


def decode_reply(packet: Packet) -> Reply:
    """Bytes that are not a reply can raise any error."""
    header, arrays = packet.header, packet.arrays()
    require_choice("Its kind", header["kind"], ("Update", "Statistics"))
    if header["kind"] == "Update":
        return Update(header["client"], float(header["rows"]), arrays)
    # Signed, so that more right answers than rows leave a negative difference.
    rows, correct = (arrays.pop(name).astype(np.int64, casting="safe") for name in ("rows", "correct"))
    activations = {name.removeprefix(_ACTIVATIONS): means for name, means in arrays.items()}
    return Statistics(header["client"], rows, correct, activations, _no_rows(header["inputs"]))


def encode_columns(schema: Schema) -> Packet:
    return Packet({"columns": [schema.x, schema.y]})


def decode_columns(packet: Packet) -> Schema:
    """A packet that `encode_columns` did not make can raise any error."""
    x, y = (None if names is None else tuple(map(str, names)) for names in packet.header["columns"])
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
