import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from program.certificates import make_certificates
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
        tls.coordinator_credentials(str(certificates))
    mixed = shutil.copytree(certificates / "coordinator", tmp_path / "mixed")
    shutil.copy(certificates / "sites/north" / tls.KEY, mixed)
    with pytest.raises(UserError, match="do not belong together"):
        tls.coordinator_credentials(str(mixed))
