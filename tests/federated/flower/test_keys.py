import ipaddress
import os
import subprocess
import sys

import pytest
from cryptography import x509

import jaxunlearn as ju
from jaxunlearn.cli import main
from jaxunlearn.federated import flower
from jaxunlearn.federated.flower import keys


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_makes_private_folders_with_a_key_for_each_name(tmp_path):
    before = os.umask(0)
    try:
        assert main(["flower", "keys", str(tmp_path), "--clients", "a", "b", "--host", "server.invalid"]) == 0
    finally:
        os.umask(before)
    own = [tmp_path / "server", *(tmp_path / "clients").iterdir()]
    assert {path.stat().st_mode & 0o077 for path in [*own, *contents(tmp_path)]} == {0}
    assert keys.listed_keys(own[0]) == {each.name: keys.own_key(each) for each in own[1:]}
    assert sum(b"PRIVATE KEY" in content for content in contents(tmp_path).values()) == 3
    certificate = x509.load_pem_x509_certificate((own[0] / "certificate.pem").read_bytes())
    hosts = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {x509.DNSName("server.invalid"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))} <= set(hosts)


def test_a_second_call_adds_clients_and_lists_none_that_was_taken_off(folder):
    listing = folder / "server" / "clients.txt"
    listing.write_text("# " + listing.read_text().rstrip())
    before = contents(folder)
    flower.make_keys(folder, ["a", "b", "d"])
    assert list(keys.listed_keys(folder / "server")) == ["b", "c", "d"]
    assert [path for path, content in before.items() if path.read_bytes() != content] == [listing]


def test_bad_names_hosts_and_lists_are_refused(folder):
    before = contents(folder)
    for clients, host, reason in [
        (["../d"], "localhost", "letters"),
        (["d e"], "localhost", "letters"),
        (["d", "D"], "localhost", "only in case"),
        (["d"], "localhost:80", "without a port"),
        (["d"], "server.invalid", "is not for"),
    ]:
        with pytest.raises(ju.InputError, match=reason):
            flower.make_keys(folder, clients, host=host)
    assert contents(folder) == before
    listing = folder / "server" / "clients.txt"
    first = listing.read_text().splitlines()[0]
    for line, reason in [("a", "must be an ECDSA"), (first[:-2], "must be an ECDSA"), (first + "2", "repeats")]:
        listing.write_text(f"{first}\n{line}")
        with pytest.raises(ju.InputError, match=f"Line 2 .* {reason}"):
            keys.listed_keys(folder / "server")


def test_a_folder_that_will_not_do_is_refused_before_anything_starts(folder, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(ju.InputError, match="a host and a port"):
        flower.Server("127.0.0.1", folder=folder / "server")
    with pytest.raises(ju.InputError, match="make_keys"):
        flower.Server("127.0.0.1:0", folder=folder)
    with keys.claimed(folder / "server", "server"), pytest.raises(ju.InputError, match="Another server"):
        flower.Server("127.0.0.1:0", folder=folder / "server")
    with pytest.raises(ju.InputError, match="not a client's key"):
        keys.own_key(folder / "server")
    (folder / "server" / "key").chmod(0o640)
    with pytest.raises(ju.InputError, match="chmod 600"):
        flower.Server("127.0.0.1:0", folder=folder / "server")


def test_a_second_run_in_one_folder_starts_nothing(folder, monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "Popen", None)
    with keys.claimed(folder, "run"):
        assert main(["flower", "run", __file__, str(folder), "--clients", "a"]) == 2
    assert "Another run is using" in capsys.readouterr().err


IMPORTS = """
import os, sys
import jaxunlearn as ju
sys.modules["flwr"] = None
try:
    import jaxunlearn.federated.flower
except ju.UnsupportedError as error:
    print(error)
del sys.modules["flwr"]
from jaxunlearn.federated.flower import superlink, supernode
from flwr.supercore import telemetry
assert (telemetry.FLWR_TELEMETRY_ENABLED, os.environ["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
assert "jax" not in sys.modules
"""


def test_flowers_processes_load_without_jax_and_without_telemetry(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    environment["FLWR_HOME"] = str(tmp_path)
    done = subprocess.run([sys.executable, "-c", IMPORTS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[flower]" in done.stdout
