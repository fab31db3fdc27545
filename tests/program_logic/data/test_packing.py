import gzip
import os

import numpy as np
import pytest
import tensorflow as tf

from program_logic.data import packing, site_rows
from program_logic.data.features.features import FeatureConfig, Features
from program_logic.data.svmlight import files

ROWS = b"1 1:1\n0 2:1\n# note\n\n2 1:3\n"


@pytest.fixture(scope="module")
def graphs():
    scalar = tf.TensorSpec([], tf.string)
    pack = tf.function(lambda *texts: packing.pack_client(files.Texts(*texts), Features()), autograph=False)
    read = tf.function(files.read_client_in_graph, autograph=False)
    return pack.get_concrete_function(*[scalar] * 4), read.get_concrete_function(scalar)


@pytest.fixture
def pack(graphs, tmp_path):
    def packed(contents, name="x.svm", in_graph=False):
        for old in tmp_path.iterdir():
            old.unlink()
        for each, text in ({name: ROWS} | contents).items():
            (tmp_path / each).write_bytes(text)
        path = str(tmp_path / name)
        return graphs[0](*(graphs[1](tf.constant(path)) if in_graph else map(tf.constant, files.read_client(path))))

    return packed


def queries_and_weights(clients):
    assert clients.fault_causes[0, packing.UNREADABLE] == b""
    rows = site_rows.site_rows(clients, tf.constant([True]))
    queries = None if clients.fault_causes[0, packing.NO_QID] != b"" else rows.query.numpy().tolist()
    return queries, rows.weight.numpy().tolist()


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ({}, (None, [1, 1, 1])),
        ({"x.svm.query": b"2\n1\n"}, ([0, 0, 1], [1, 1, 1])),
        ({"x.group": b"\xef\xbb\xbf1.0\r\n\r\n2.000000000000000000e+00 \r\n"}, ([0, 1, 1], [1, 1, 1])),
        ({"x.svm.weight": b"3\r0\r.5"}, (None, [3, 0, 0.5])),
        ({"x.svm.group": b"2\n1\n", "x.svm.weight": b"4\n5\n"}, ([0, 0, 1], [4, 4, 5])),
        ({"x.svm.query": b"2\n1\n", "x.svm.weight": b"4\n5\n6\n"}, ([0, 0, 1], [4, 5, 6])),
        ({"x.svm.query": b"2\n", "x.svm": b"1 qid:a 1:1\n0 qid:b 1:1\n"}, ([0, 1], [1, 1])),
    ],
)
def test_side_files_give_queries_and_weights(pack, contents, expected, in_graph):
    assert queries_and_weights(pack(contents, in_graph=in_graph)) == expected


@pytest.mark.parametrize("side", ["x.svm.gz.query", "x.svm.query", "x.query", "x.svm.query.gz"])
def test_a_packed_file_keeps_its_side_file(pack, side):
    sizes = gzip.compress(b"1\n2\n") if side.endswith(".gz") else b"1\n2\n"
    assert queries_and_weights(pack({"x.svm.gz": gzip.compress(ROWS), side: sizes}, "x.svm.gz"))[0] == [0, 1, 1]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"x.svm.query": b"2\n2\n"}, b"more rows than the data has"),
        ({"x.svm.query": b"2\n"}, b"end before the rows do"),
        ({"x.svm.query": b"2\n\nsecret\n"}, b"line 3 of its .query or .group file is not one whole number"),
        ({"x.svm.weight": b"1\n-1\n1\n"}, b"line 2 of its .weight file is not one number of 0 or more"),
        ({"x.svm.weight": b"1\n1\n"}, b"one line for each row"),
        ({"x.svm.weight": b"1\n", "x.svm": b"1 cost:2 1:1\n"}, b"a .weight file too"),
        ({"x.svm.weight": gzip.compress(b"1\n1\n1\n")[:-3]}, b"its side file: the archive is truncated"),
    ],
)
def test_a_side_file_that_does_not_fit_makes_the_client_unreadable(pack, contents, cause):
    clients = pack(contents)
    assert cause in clients.fault_causes[0, packing.UNREADABLE].numpy()
    assert clients.headers[0, packing.ROWS] == 0 == len(clients.weights)


def test_clicks_are_each_querys_highest_labels():
    def pack(text, groups=b""):
        return packing.pack_client(files.Texts(text, b"", groups, b""), Features(config=FeatureConfig((), True)))

    assert pack(b"1 qid:a\n3 qid:b\n0 qid:a\n3 qid:b\n2 qid:b\n").labels.numpy().tolist() == [1, 1, 0, 1, 0]
    assert pack(ROWS, b"2\n1\n").labels.numpy().tolist() == [1, 0, 1]
    assert b"no qid" in pack(ROWS).fault_causes[0, packing.UNREADABLE].numpy()


def test_the_fingerprint_covers_all_that_was_parsed_and_nothing_else(pack):
    changes = [{"x.svm": ROWS.replace(*pair)} for pair in [(b"2:1", b"7:1"), (b"1:3", b"1:4"), (b"0 ", b"5 ")]]
    changes += [{"x.svm.query": b"1\n2\n"}, {"x.svm.weight": b"1\n2\n1\n"}, {}]
    assert len({int(pack(change).fingerprints[0]) for change in changes}) == len(changes)
    resaved = {"x.svm": ROWS.replace(b"\n", b" \r\n"), "x.svm.weight": b"1\n1\n1\n"}
    np.testing.assert_array_equal(pack(resaved).fingerprints, pack({}).fingerprints)


def test_a_clients_version_follows_its_side_files(tmp_path):
    (tmp_path / "x.svm").write_bytes(ROWS)
    versions = [files.version(str(tmp_path / "x.svm"))]
    for text in b"1\n", b"1\n2\n":
        (tmp_path / "x.svm.weight").write_bytes(text)
        os.utime(tmp_path, ns=(1, 1))  # The clock may not have ticked since the folder was made.
        versions.append(files.version(str(tmp_path / "x.svm")))
    assert len(set(versions)) == 3 and files.version(str(tmp_path / "x.svm")) == versions[-1]
