import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from program.certificates import make_certificates, make_request, revoke, sign_request
from program.runtimes.workers import tls
from program_logic.errors import UserError


def test_keys_are_private_and_each_holder_has_its_own(certificates):
    keys = list(certificates.rglob(tls.KEY))
    assert len({key.read_bytes() for key in keys}) == 5  # The authority, the coordinator and three sites.
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
    assert {stat.S_IMODE(key.parent.stat().st_mode) for key in keys} == {0o700}


def test_running_again_adds_a_site_and_changes_nothing_else(tmp_path):
    command = [sys.executable, "-m", "program.certificates", f"--output_dir={tmp_path}", "--sites=a"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.pem")}
    assert make_certificates(tmp_path, ["a", "b"]) == [tmp_path / "sites" / "b"]
    assert {path: path.read_bytes() for path in before} == before
    assert (tmp_path / "sites/b" / tls.AUTHORITY).read_bytes() == before[tmp_path / "coordinator" / tls.AUTHORITY]


def test_no_second_authority_is_made_in_silence(tmp_path):
    make_certificates(tmp_path, ["a"])
    shutil.rmtree(tmp_path / "authority")
    with pytest.raises(UserError, match="no authority"):
        make_certificates(tmp_path, ["b"])


@pytest.mark.parametrize("site", ["", "..", "../a", "a=b", "a\nb"])
def test_a_name_never_becomes_another_path(tmp_path, site):
    with pytest.raises(UserError, match="cannot name a site"):
        make_certificates(tmp_path / "out", [site])
    assert not list(tmp_path.iterdir())


def test_a_wrong_or_mixed_up_folder_is_explained(certificates, tmp_path):
    with pytest.raises(UserError, match="coordinator/ to the coordinator"):
        tls.Credentials(certificates, tls.COORDINATOR)
    mixed = shutil.copytree(certificates / "coordinator", tmp_path / "mixed")
    shutil.copy(certificates / "sites/north" / tls.KEY, mixed)
    with pytest.raises(UserError, match="do not belong together"):
        tls.Credentials(mixed, tls.COORDINATOR)


def test_openssl_accepts_them_strictly(certificates, require):
    require("openssl", ["openssl", "version"])
    for holder in ("authority", "coordinator", "sites/north"):
        trusted = ["-CAfile", certificates / holder / tls.AUTHORITY]
        subprocess.run(
            ["openssl", "verify", "-x509_strict", *trusted, certificates / holder / tls.CERTIFICATE], check=True
        )


def test_a_site_keeps_its_key_to_itself(tmp_path):
    fingerprint = make_request(tmp_path / "tls")
    assert sign_request(tmp_path / "all", "west", tmp_path / "tls/request.pem") == fingerprint
    assert {path.name for path in (tmp_path / "all/sites/west").iterdir()} == {tls.AUTHORITY, tls.CERTIFICATE}
    assert b"PRIVATE" not in (tmp_path / "tls/request.pem").read_bytes()
    shutil.copytree(tmp_path / "all/sites/west", tmp_path / "tls", dirs_exist_ok=True)
    assert tls.host_name("west") in tls.Credentials(tmp_path / "tls", tls.SITE).holder.host_names
    assert make_request(tmp_path / "tls") == fingerprint  # Asking for a renewal does not lose the key in use.
    with pytest.raises(UserError, match="there already"):
        sign_request(tmp_path / "all", "west", tmp_path / "tls/request.pem")
    with pytest.raises(UserError, match="not a certificate request"):
        sign_request(tmp_path / "all", "east", tmp_path / "tls/key.pem")


def test_expiry_is_named_and_warned_of(tmp_path, caplog):
    for name, days in ("long", 31), ("short", 29), ("over", -0.5):
        make_certificates(tmp_path, [name], days)
    tls.Credentials(tmp_path / "sites/long", tls.SITE)
    assert not caplog.text
    tls.Credentials(tmp_path / "sites/short", tls.SITE)
    assert "certificate expires on" in caplog.text
    with pytest.raises(UserError, match="its certificate expired on"):
        tls.Credentials(tmp_path / "sites/over", tls.SITE)


@pytest.mark.parametrize("holder", ["coordinator", "authority"])
def test_a_key_with_a_passphrase_is_named(tmp_path, holder):
    make_certificates(tmp_path, [])
    path, lock = tmp_path / holder / tls.KEY, serialization.BestAvailableEncryption(b"word")
    path.write_bytes(
        tls.read_key(path).private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
    )
    with pytest.raises(UserError, match="locked with a passphrase"):
        tls.Credentials(tmp_path / "coordinator", tls.COORDINATOR)
        make_certificates(tmp_path, ["north"])


def test_revoking_one_leaves_the_others_and_takes_only_the_authoritys_word(tmp_path, certificates):
    make_certificates(tmp_path, ["a", "b", "c"])
    for name in "ab":
        revoke(tmp_path, tmp_path / "sites" / name)
    for name in "ab":
        with pytest.raises(UserError, match="was revoked"):
            tls.Credentials(tmp_path / "sites" / name, tls.SITE)
    tls.Credentials(tmp_path / "sites/c", tls.SITE)
    with pytest.raises(UserError, match="not a certificate that"):
        revoke(tmp_path, certificates / "sites/north")
    other = shutil.copytree(certificates / "coordinator", tmp_path / "other")
    shutil.copy(tmp_path / "authority" / tls.REVOKED, other)
    with pytest.raises(UserError, match="another authority's"):
        tls.Credentials(other, tls.COORDINATOR)
