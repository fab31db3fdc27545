import asyncio
import collections
import copy

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from program_logic import errors
from program_logic.data.population.listing import Client
from program_logic.data.source import SvmlightDataSource

CLIENTS = [Client(f"{n:02d}", f"/data/{n:02d}", "north" if n < 25 else "south", 1000 * n) for n in range(30)]


def numbers(sites):
    return [[int(path[-2:]) for path in paths] for paths in sites]


def cohorts(source, count=5):
    iterator = source.iterator()
    return [sorted(np.concatenate(numbers(iterator.select(6))).tolist()) for _ in range(count)]


def test_cohorts_follow_the_seed_and_not_the_layout_the_paths_or_the_order():
    expected = cohorts(SvmlightDataSource(CLIENTS, seed=3))
    moved = [attrs.evolve(client, path=f"/elsewhere/{client.id}", size=None) for client in reversed(CLIENTS)]
    for sites in None, 1, 4, ["south", "empty", "north"]:
        assert cohorts(SvmlightDataSource(moved, seed=3, sites=sites)) == expected
    assert cohorts(SvmlightDataSource(CLIENTS, seed=4)) != expected
    ids = SvmlightDataSource(CLIENTS, seed=3).client_ids().iterator().select(6)
    assert [int(name) for name in ids] == expected[0]


def test_cohorts_are_uniform_and_without_repeats():
    drawn = cohorts(SvmlightDataSource(CLIENTS), count=1000)
    assert all(len(set(cohort)) == 6 for cohort in drawn)
    counts = collections.Counter(np.concatenate(drawn))
    assert len(counts) == 30 and all(150 < count < 250 for count in counts.values())
    assert len(SvmlightDataSource(CLIENTS).iterator().select(1000)) == 30


def test_layouts():
    chosen = [1, 10, 20, 29]
    assert numbers(SvmlightDataSource(CLIENTS).arrange(chosen)) == [[1], [10], [20], [29]]
    assert numbers(SvmlightDataSource(CLIENTS, sites=2).arrange(chosen)) == [[1, 29], [10, 20]]
    assert numbers(SvmlightDataSource(CLIENTS, sites=3).arrange([5])) == [[5], [], []]
    named = SvmlightDataSource(CLIENTS, sites=["south", "empty", "north"])
    assert numbers(named.arrange(chosen)) == [[29], [], [1, 10, 20]]
    assert named.federated_type == named.iterator().federated_type
    assert named.federated_type == tff.FederatedType(tff.TensorType(np.str_, [None]), tff.CLIENTS)
    with pytest.raises(errors.UserError, match="'25' is at the site 'south', but the sites are north"):
        SvmlightDataSource(CLIENTS, sites=["north"])


def test_an_iterator_resumes_from_a_copy_its_bytes_or_its_position():
    source = SvmlightDataSource(CLIENTS, seed=-1, sites=["north", "south"])
    iterator = source.iterator()
    iterator.select(6)
    restored = [copy.deepcopy(iterator), type(iterator).from_bytes(iterator.to_bytes()), source.iterator().at(1)]
    assert restored == [iterator] * 3 and restored[0].source is source
    expected = numbers(iterator.select(6))
    assert iterator not in restored
    assert [numbers(each.select(6)) for each in restored] == [expected] * 3


def test_a_stock_state_manager_saves_and_restores_an_iterator(tmp_path):
    source, manager = SvmlightDataSource(CLIENTS), tff.program.FileProgramStateManager(tmp_path)
    asyncio.run(manager.save([source.iterator().at(7)], version=1))
    assert asyncio.run(manager.load(1, [source.iterator()])) == [source.iterator().at(7)]


def test_everyone_comes_once_in_bounded_groups_that_keep_all_sites_busy():
    many = [Client(f"{n:04d}", f"{n:04d}", "north" if n < 600 else "south") for n in range(1200)]
    groups = list(SvmlightDataSource(many, sites=["north", "south"]).everyone())
    assert [[len(paths) for paths in group] for group in groups] == [[300, 300], [300, 300]]
    assert sorted(int(path) for group in groups for paths in group for path in paths) == list(range(1200))

    large = [attrs.evolve(client, size=2**28) for client in CLIENTS[:3]]
    assert [numbers(group) for group in SvmlightDataSource(large, sites=2).everyone()] == [[[0], [1]], [[2], []]]


def test_the_client_data_view_gives_dense_rows(tmp_path):
    (tmp_path / "a.svm").write_text("1 2:3\n0 0:1\n")
    (tmp_path / "b.svm").write_text("")
    data = SvmlightDataSource(tmp_path).client_data(num_features=2)

    def rows(dataset):
        return [(row["x"].tolist(), row["y"].tolist()) for row in dataset.as_numpy_iterator()]

    assert isinstance(data, tff.simulation.datasets.ClientData) and data.client_ids == ["a.svm", "b.svm"]
    assert data.create_tf_dataset_for_client("a.svm").element_spec == data.element_type_structure
    assert rows(data.create_tf_dataset_for_client("b.svm")) == []
    in_graph = tf.function(data.serializable_dataset_fn, autograph=False)(tf.constant("a.svm"))
    assert rows(in_graph) == rows(data.create_tf_dataset_for_client("a.svm")) == [([0, 0, 3], 1), ([1, 0, 0], 0)]

    (tmp_path / "a.svm").write_text("0,2 1:1\n 2:1\n")
    multilabel = SvmlightDataSource(tmp_path).client_data(num_features=2, num_labels=3)
    assert rows(multilabel.create_tf_dataset_for_client("a.svm")) == [([0, 1, 0], [1, 0, 1]), ([0, 0, 1], [0, 0, 0])]
