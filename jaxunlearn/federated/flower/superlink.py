"""The SuperLink's process. It reads a secret on standard input, and writes the port that it listens on."""

import socket
import sys
from pathlib import Path

import uvicorn
from flwr.common.constant import ISOLATION_MODE_PROCESS, TRANSPORT_TYPE_GRPC_RERE
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app

from jaxunlearn.federated.flower.gate import Gate
from jaxunlearn.federated.flower.keys import AUTHORITY, CERTIFICATE, KEY, listed_keys
from jaxunlearn.federated.flower.processes import end_with_parent


def main(folder: Path, host: str, port: int) -> None:
    secret = sys.stdin.readline().strip()
    end_with_parent()
    authority, certificate, key = (folder / name for name in (AUTHORITY, CERTIFICATE, KEY))
    config = SuperLinkLifespanConfig(
        host=host,
        port=port,
        insecure=False,
        certificates=(authority.read_bytes(), certificate.read_bytes(), key.read_bytes()),
        ssl_ca_certfile=str(authority),
        ssl_certfile=str(certificate),
        ssl_keyfile=str(key),
        enable_supernode_auth=True,
        # The gate guards what these would.
        authn_plugin=NoOpControlAuthnPlugin(),
        superexec_auth_secret=None,
        # It starts no SuperExec, so it never runs or installs an app's code.
        isolation=ISOLATION_MODE_PROCESS,
        runtime_dependency_install=False,
        # A file would keep models after they were deleted.
        database=FLWR_IN_MEMORY_DB_NAME,
        # No other port.
        control_address="",
        fleet_api_address=None,
        health_server_address=None,
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        simulation=False,
        enable_event_log=False,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        artifact_provider=None,
    )
    served = uvicorn.Config(
        Gate(create_app(config, SuperLinkLifespan), secret, listed_keys(folder).values()),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        ws="none",
        # Longer than its callers keep a connection, or one would be closed under them.
        timeout_keep_alive=60,
    )
    try:
        served.load()
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        sys.exit(str(error))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(served).run([listener])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
