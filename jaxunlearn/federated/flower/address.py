"""Where a server listens."""

from flwr.supercore.address import parse_address

from jaxunlearn.core.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:8080"


def host_of(address: str) -> str:
    parsed = parse_address(address) if isinstance(address, str) else None
    if parsed is None or not parsed[0]:
        raise InputError(f"address must be a host and a port, such as {DEFAULT_ADDRESS!r}, not {address!r}.")
    return parsed[0]
