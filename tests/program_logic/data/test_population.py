import logging
import os

import pytest

from program_logic import errors
from program_logic.data import limits
from program_logic.data.population.listing import Client, clients_from_names, list_clients

BYSTANDERS = [".DS_Store", "README.md", "Readme", "LICENSE.txt", "a.svm~", "clients.csv", "_SUCCESS", "a.svm.query"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data [1]"
    (folder / "old").mkdir(parents=True)
    for name in "b é.txt", "a.svm", "old/a.svm":
        (folder / name).write_text("1 1:1\n")
    return folder


def ids(data):
    return [client.id for client in list_clients(data)]


def test_a_folder_holds_a_client_a_file_and_says_what_it_left_out(folder, caplog, monkeypatch):
    for name in BYSTANDERS:
        (folder / name).touch()
    monkeypatch.setattr(logging.getLogger("fedlight"), "propagate", True)
    with caplog.at_level(logging.INFO, "fedlight"):
        clients = list_clients(folder)
    assert clients == tuple(Client(name, str(folder / name), size=6) for name in ("a.svm", "b é.txt"))
    assert all(name in caplog.text for name in [*BYSTANDERS, "old/"])


def test_a_site_lists_by_the_same_rules():
    clients = clients_from_names(["/d/license.svm", "/d/0", *(f"/d/{name}" for name in BYSTANDERS)], "north")
    assert clients == (Client("0", "/d/0", "north"), Client("license.svm", "/d/license.svm", "north"))


def test_tables_are_clients_only_when_asked_for(tmp_path):
    for name in "a.csv", "b.TSV.gz", "manifest.csv", "README.md":
        (tmp_path / name).write_text("y,x\n")
    with pytest.raises(errors.UserError, match=r"holds CSV files.*`label_column`"):
        list_clients(tmp_path)
    (tmp_path / "codebook.txt").touch()
    assert [client.id for client in list_clients(tmp_path, tables=True)] == ["a.csv", "b.TSV.gz"]
    assert [client.id for client in list_clients(tmp_path / "a.csv", tables=True)] == ["a.csv"]
    assert [client.id for client in list_clients(tmp_path / "*.txt", tables=True)] == ["codebook.txt"]


def test_globs_and_single_files(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert ids("**/*.svm") == ["a.svm", "old/a.svm"]
    assert ids("old/*") == ids("old") == ids("a.svm") == ["a.svm"]
    assert ids("b é.txt") == ["b é.txt"]
    assert list_clients("a.svm")[0].path == str(folder / "a.svm")
    (folder / "misnamed.csv").write_text("1 1:0.5\n")
    assert ids("misnamed.csv") == ["misnamed.csv"]


def test_a_broken_link_stays_a_client_so_that_it_is_reported(folder):
    (folder / "c.svm").symlink_to("nowhere")
    assert list_clients(folder)[-1] == Client("c.svm", str(folder / "c.svm"))


def test_no_clients_is_a_message_that_names_the_place(tmp_path):
    (tmp_path / "split" / "train").mkdir(parents=True)
    os.mkfifo(tmp_path / "pipe")
    cases = {
        "absent": "absent does not exist",
        "*.svm": "matches no file",
        "split/train": "train holds no clients",
        "split": "but folders such as .*split/train",
        "pipe": "save it as a file",
    }
    for data, message in cases.items():
        with pytest.raises(errors.UserError, match=message):
            list_clients(tmp_path / data)


MANIFESTS = {
    "clean": "client_id,path,site\n1,old/a.svm,north\n2,b é.txt,south\n",
    "semicolons": "\ufeffclient_id;path;site\r\n1;old/a.svm;north\r\n2;b é.txt;south\r\n",
    "tabs and cr": "client_id\tpath\tsite\r1\told/a.svm\tnorth\r2\tb é.txt\tsouth",
    "title": 'sep=,\n"Clients, by path",,\n,,\nClient ID,PATH,Site\n,,\n1,old/a.svm,north\n\n2,b é.txt,south\n,,\n',
    "more columns": ',site,note,path,client_id\n,south,"x,\ny",b é.txt,2\n,north,,old/a.svm,1,\n',
    "spaces and quotes": '"client_id", "path", "site"\n 1 , "old/a.svm", north \n2,b é.txt ,south\n',
    "backslashes": "client_id,path,site\n1,old\\a.svm,north\n2,.\\b é.txt,south\n",
    "decomposed accents": "client_id,path,site\n1,old/a.svm,north\n2,b e\u0301.txt,south\n",
    "joined": "client_id,path,site\n1,old/a.svm,north\n# more\n\ufeffclient_id,path,site\n2,b é.txt,south\n",
}


@pytest.mark.parametrize("text", MANIFESTS.values(), ids=MANIFESTS)
def test_a_manifest_from_a_spreadsheet_reads_like_a_clean_one(text, folder):
    (folder / "m.csv").write_bytes(text.encode())
    assert list_clients(folder / "m.csv") == (
        Client("1", str(folder / "old/a.svm"), "north", 6),
        Client("2", str(folder / "b é.txt"), "south", 6),
    )


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"client_id,path\n1,a.svm\n2,gone.svm\n3,old\n", "m.csv:3: there is no file gone.svm\n.*m.csv:4: "),
        (b"Title\nclient_id,path\nx,a.svm\nx,old/a.svm\n", "m.csv:4: the client_id 'x' is repeated from line 3"),
        (b"client_id,path\n,,\n", "m.csv holds no clients"),
        (b"client_id,path\n1\n", "m.csv:2: the row has no path"),
        (b"client_id,path\n,a.svm\n", "m.csv:2: the row has no client_id"),
        (b"client_id,path,Path\n1,a.svm,b\n", "m.csv:1: the header has two columns named path"),
        (b"id,file\n1,a.svm\n", "m.csv:1: .*no header with client_id and path"),
        (b"1,0.5,3\n", "m.csv:1: .*convert it to svmlight"),
        (b"client_id,path\n\xe9,a.svm\n", "m.csv:2: this is not UTF-8"),
        ("client_id,path\n1,a.svm\n".encode("utf-16"), "m.csv:1: this is not UTF-8"),
        (b"client_id,path\n1,a.svm\n" + b"\n" * 100, "m.csv: the manifest is over the limit"),
    ],
)
def test_a_bad_manifest_gets_a_message_that_names_the_cause(contents, message, folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", 100)
    (folder / "m.csv").write_bytes(contents)
    with pytest.raises(errors.UserError, match=message):
        list_clients(folder / "m.csv")


def test_paths_on_other_hosts_are_kept_as_written(tmp_path):
    (tmp_path / "m.txt").write_text("client_id,path,site\nx,far/x.svm,north\n")
    assert list_clients(tmp_path / "m.txt", local=False) == (Client("x", "far/x.svm", "north"),)
