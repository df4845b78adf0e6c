"""A Flower client over one party's own rows."""

import flwr.client
from flwr.common import FitIns, FitRes, GetPropertiesIns, GetPropertiesRes

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.client.training import client_update
from jaxunlearn.federated.flower import wire
from jaxunlearn.federated.flower.address import DEFAULT_ADDRESS
from jaxunlearn.federated.flower.connection import answer_server
from jaxunlearn.federated.messages import Round
from jaxunlearn.federated.model import first_global_model
from jaxunlearn.training.recipe import Recipe, require_recipe


class Client(flwr.client.Client):
    """Answers a server with `client_update` and `client_statistics`. Its rows never leave the process.

    Args:
        data: Its own rows.
        recipe: How it trains. It must build the server's network, whose weights then replace those built.
        name: One of the job's `clients`. With the job's seed it decides the batches, as in a simulation.
    """

    def __init__(self, data: Dataset, recipe: Recipe, *, name: int | str) -> None:
        require_dataset("data", data)
        require_recipe(recipe)
        self._data, self._recipe, self._name = data, recipe, str(name)
        self._like = first_global_model(recipe, 0)

    def join(
        self, address: str = DEFAULT_ADDRESS, *, timeout: float = 3600.0, root_certificates: bytes | None = None
    ) -> None:
        """Answer the server until it closes. If it is not up yet, or the connection breaks, try again.

        Args:
            timeout: Seconds without a word from the server, after which this raises TimeoutError.
            root_certificates: For TLS, the PEM bytes of the authority that signed the server's certificate.
                Without them, the address must be a loopback one.
        """
        answer_server(self, address, timeout, root_certificates)

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if "refused" in ins.config:
            raise InputError(f"The server refused client {self._name!r}: {ins.config['refused']!s}")
        return GetPropertiesRes(wire.OK, {"name": self._name, "columns": wire.encode_columns(self._data.schema)})

    def fit(self, ins: FitIns) -> FitRes:
        model, task = wire.decode_instruction(ins, self._like)
        if isinstance(task, Round):
            return wire.encode_reply(
                client_update(model, self._data, self._recipe, client=self._name, **task._asdict())
            )
        return wire.encode_reply(client_statistics(model, self._data, client=self._name, **task._asdict()))
