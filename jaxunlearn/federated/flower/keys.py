"""The folders of a server and of a client: their keys, and the list that binds each client's name to its key."""

import contextlib
import datetime
import ipaddress
import os
import re
import ssl
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock, Timeout
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from jaxunlearn.checkpoint.staging import publish_folder, replace_file
from jaxunlearn.core.errors import InputError, listed

Folder: TypeAlias = str | os.PathLike[str]

AUTHORITY, CERTIFICATE, KEY, LIST = "authority.pem", "certificate.pem", "key", "clients.txt"
LOOPBACK = ("127.0.0.1", "localhost", "::1")
MOST_CLIENTS = 1000
_YEARS = 10
_PEM, _SSH = serialization.Encoding.PEM, serialization.Encoding.OpenSSH
_REMEDY = "Make the folders with flower.make_keys or `jaxunlearn flower keys`."


def make_keys(folder: Folder, clients: Iterable[int | str], *, host: str = "127.0.0.1") -> None:
    """Make `folder/server`, and `folder/clients/NAME` for each client. Only their owner can read them.

    Keys that are there already are kept, so a second call adds clients.

    Args:
        host: The name or IP address by which the clients reach the server. Its certificate is for that and loopback.
    """
    names, server = client_names(clients), Path(folder) / "server"
    if odd := [name for name in names if not re.fullmatch(r"\w[\w.-]{0,63}", name)]:
        raise InputError(
            f"A client's name is its folder's too: use up to 64 letters, digits, _ . -, not {listed(odd)}."
        )
    if len({name.casefold() for name in names}) < len(names):
        raise InputError("Some clients' names differ only in case, which not every file system tells apart.")
    wanted = _subject(host)
    if not server.exists():
        _publish(server, _server_files({wanted, *map(_subject, LOOPBACK)}) | {LIST: b""})
    certificate = x509.load_pem_x509_certificate(_read(server / CERTIFICATE))
    if wanted not in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value:
        raise InputError(
            f"The certificate in {server} is not for {host!r}. Make new keys in another folder, and copy any "
            "forgotten.json to its server, or its jobs would train on what was forgotten."
        )
    known = listed_keys(server)
    for name in names:
        # A client with a folder but no line was taken off the list, and stays off.
        if name not in known and not (own := Path(folder) / "clients" / name).exists():
            key = ec.generate_private_key(ec.SECP384R1())
            private = key.private_bytes(_PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
            _publish(own, {KEY: private, AUTHORITY: _read(server / AUTHORITY)})
            line = key.public_key().public_bytes(_SSH, serialization.PublicFormat.OpenSSH) + f" {name}".encode()
            replace_file(server / LIST, b"\n".join([*_read(server / LIST).splitlines(), line, b""]))


def client_names(clients: Iterable[int | str]) -> list[str]:
    is_list = isinstance(clients, Iterable) and not isinstance(clients, str)
    if not is_list or not (names := list(map(str, islice(clients, MOST_CLIENTS + 1)))):
        raise InputError(f"clients must list the clients' names, such as ['north', 'south'], not {clients!r}.")
    if len(names) > MOST_CLIENTS:
        raise InputError(f"clients lists more names than the limit of {MOST_CLIENTS:,}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"clients repeats {listed(repeated)}. Each needs a name of its own.")
    return names


def listed_keys(folder: Path) -> dict[str, bytes]:
    """Each client's public key, as Flower gives it. A line of the list is an OpenSSH public key and then a name."""
    keys: dict[str, bytes] = {}
    for number, line in enumerate(_read(folder / LIST).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith(b"#"):
            continue
        where = f"Line {number} of {folder / LIST}"
        try:
            name, key = line.split(maxsplit=2)[2].decode().strip(), serialization.load_ssh_public_key(line.strip())
        except (IndexError, ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InputError(f"{where} must be an ECDSA public key and a name: ecdsa-sha2-nistp384 AAAA... north")
        if name in keys or public_key_to_bytes(key) in keys.values():
            raise InputError(f"{where} repeats a name or a key. Each client needs its own of both.")
        keys[name] = public_key_to_bytes(key)
    return keys


def own_key(folder: Path) -> bytes:
    """A client's public key, as Flower gives it."""
    try:
        key = serialization.load_ssh_private_key(private_key(folder), None)
    except InputError:
        raise
    except (TypeError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{folder / KEY} is not a client's key: ECDSA, in OpenSSH's format, with no passphrase.")
    return public_key_to_bytes(key.public_key())


def private_key(folder: Path) -> bytes:
    content = _read(folder / KEY)
    if os.name != "nt" and (folder / KEY).stat().st_mode & 0o077:
        raise InputError(f"Other users can read the private key {folder / KEY}. Run chmod 600 on it.")
    return content


def trusting(folder: Path) -> ssl.SSLContext:
    """Trusts the folder's authority, and no other."""
    try:
        return ssl.create_default_context(cadata=_read(folder / AUTHORITY).decode(errors="replace") or "empty")
    except (ssl.SSLError, TypeError) as error:
        raise InputError(f"{folder / AUTHORITY} is not a certificate in PEM. {_REMEDY}") from error


@contextlib.contextmanager
def claimed(folder: Path, purpose: str) -> Iterator[None]:
    """Two users of one folder would answer as one client, or write one journal."""
    try:
        lock = FileLock(folder / f".{purpose}.lock", thread_local=False).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another {purpose} is using {folder}. Stop it first.") from None
    with lock:
        yield


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    with publish_folder(folder) as draft:
        draft.chmod(0o700)
        for name, content in files.items():
            (draft / name).touch(0o600)
            (draft / name).write_bytes(content)


def _subject(host: str) -> x509.GeneralName:
    if not isinstance(host, str):
        raise InputError(f"host must be a name or an IP address as text, not {host!r}.")
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(host))
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
        raise InputError(f"host must be a name or an IP address, without a port, not {host!r}.")
    return x509.DNSName(host)


def _server_files(hosts: Iterable[x509.GeneralName]) -> dict[str, bytes]:
    """The authority's own key is not kept, so nothing else can ever be signed with it."""
    signer, key = ec.generate_private_key(ec.SECP384R1()), ec.generate_private_key(ec.SECP384R1())
    now, issuer = datetime.datetime.now(datetime.UTC), x509.Name.from_rfc4514_string("CN=jaxunlearn authority")

    def signed(subject: x509.Name, public: ec.EllipticCurvePublicKey, *extensions: Any) -> bytes:
        valid = now - datetime.timedelta(1), now + datetime.timedelta(365 * _YEARS)
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), *valid)
        # Python 3.13 checks certificates strictly, and wants both.
        own = x509.SubjectKeyIdentifier.from_public_key(public)
        for each in (*extensions, own, x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())):
            builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(signer, hashes.SHA384()).public_bytes(_PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    server = x509.Name.from_rfc4514_string("CN=jaxunlearn server")
    return {
        AUTHORITY: signed(issuer, signer.public_key(), x509.BasicConstraints(True, 0), signs_certificates),
        CERTIFICATE: signed(server, key.public_key(), x509.SubjectAlternativeName(hosts)),
        KEY: key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
