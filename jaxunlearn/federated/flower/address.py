"""Where a server listens."""

from ipaddress import ip_address

from flwr.supercore.address import parse_address

from jaxunlearn.core.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:8080"


def is_loopback(address: str) -> bool:
    """By its spelling alone, since what any other name resolves to can change."""
    parsed = parse_address(address) if isinstance(address, str) else None
    if parsed is None or not (host := parsed[0]):
        raise InputError(f"address must be a host and a port, such as {DEFAULT_ADDRESS!r}, not {address!r}.")
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_private(address: str, remedy: str, *, tls: bool) -> None:
    if not (is_loopback(address) or tls):
        raise InputError(
            f"{address} is not a loopback address, and without TLS anyone on the network could read and alter the "
            f"model and the clients' updates. Pass {remedy}, or use 127.0.0.1."
        )
