import asyncio
import json
import pathlib

import attrs
import pytest

from program_logic import SvmlightDataSource, UserError
from program_logic.computations.first_pass import contents

TEXTS = "1 1:1\n0 2:1\n", "1 3:1\n"


@pytest.fixture
def check(in_process, plain_loader):
    def run(source, saved=None, stop=True):
        return json.loads(json.dumps(asyncio.run(contents.check("training", source, plain_loader, saved, stop))))

    return run


def out_of_sight(source, *sites):
    clients = [attrs.evolve(client, site=site, size=None) for client, site in zip(source.clients, sites, strict=True)]
    return SvmlightDataSource(clients, sites=("a", "b"))


@pytest.mark.parametrize("edited", ["0 1:1\n1 2:1\n", "1 1:1\n0 4:1\n", "1 1:1\n0 2:2\n", "0 2:1\n1 1:1\n"])
def test_an_edit_of_the_same_size_is_noticed(check, population_of, edited):
    saved = check(population_of(*TEXTS))
    with pytest.raises(UserError, match=r"have changed.*`on_changed_file=reread`"):
        check(population_of(edited, TEXTS[1]), saved)
    assert check(population_of(edited, TEXTS[1]), saved, stop=False)["sites"] != saved["sites"]


def test_a_new_side_file_is_a_change_and_a_copy_with_a_comment_is_none(check, population_of):
    source = population_of(*TEXTS)
    saved = check(source)
    assert (
        check(population_of(TEXTS[0] + "# checked\n", TEXTS[1], name="copy", sites=1), saved)["sites"] == saved["sites"]
    )
    pathlib.Path(f"{source.clients[1].path}.weight").write_text("2\n")
    with pytest.raises(UserError, match="have changed"):
        check(source, saved)


def test_untouched_files_are_not_read(check, population_of):
    source = population_of(*TEXTS)
    saved = check(source) | {"sites": {"": 0}}
    assert check(source, saved) == saved


def test_the_site_is_named_and_clients_may_move_between_sites(check, population_of):
    saved = check(out_of_sight(population_of(*TEXTS), "a", "b"))
    assert list(check(out_of_sight(population_of(*TEXTS), "a", "a"), saved)["sites"]) == ["a"]
    with pytest.raises(UserError, match=r"checkpoint, at b\."):
        check(out_of_sight(population_of(TEXTS[0], "0 3:1\n"), "a", "b"), saved)
