"""What a server's finished requests have forgotten, which all its later jobs keep out."""

import json
from pathlib import Path

from jaxunlearn.checkpoint.staging import replace_file
from jaxunlearn.core.errors import StorageError
from jaxunlearn.federated.model import FederatedModel, Leaving, record_of

FILE = "forgotten.json"


def read_ledger(folder: Path) -> Leaving:
    try:
        saved = json.loads((folder / FILE).read_bytes())
        erasures = tuple((str(client), str(ticket)) for client, ticket in saved["erasures"])
        return Leaving(tuple(map(int, saved["classes"])), tuple(map(str, saved["clients"])), erasures)
    except FileNotFoundError:
        return Leaving()
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"{folder / FILE} is damaged ({error!r:.100}), so a job could train on forgotten rows. It must be JSON "
            'with the lists "classes", "clients" and "erasures".'
        ) from error


def write_ledger(folder: Path, model: FederatedModel) -> None:
    replace_file(folder / FILE, json.dumps(kept_out(model)._asdict(), indent=1).encode())


def kept_out(model: FederatedModel) -> Leaving:
    record = record_of(model)
    return Leaving(record.forgotten, record.left, record.erasures)
