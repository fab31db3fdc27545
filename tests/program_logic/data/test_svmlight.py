import bz2
import gzip

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from sklearn.datasets import dump_svmlight_file

from program_logic import errors
from program_logic.data.svmlight.reading import decode_libsvm, read_svmlight

LINES = ["1 0:2 3:0.5", "-1", "2.5 9:4 1:1"]
DENSE = np.zeros([3, 10], np.float32)
DENSE[[0, 0, 2, 2], [0, 3, 1, 9]] = 2, 0.5, 1, 4


def dense(examples):
    return tf.sparse.to_dense(examples["x"]).numpy()


def test_lines_decode_eagerly_in_a_function_and_in_a_dataset():
    def decode(lines):
        return decode_libsvm(lines, 9)

    lines = tf.data.Dataset.from_tensor_slices(LINES)
    for examples in (
        decode(LINES),
        tf.function(decode)(tf.constant(LINES)),
        lines.batch(3).map(decode).get_single_element(),
    ):
        np.testing.assert_array_equal(dense(examples), DENSE)
        assert examples["y"].numpy().tolist() == [1, -1, 2.5]
    assert lines.map(decode).element_spec["x"].shape[1] == 10
    np.testing.assert_array_equal(np.concatenate([dense(row) for row in lines.map(decode)]), DENSE)
    np.testing.assert_array_equal(dense(decode(LINES[0])), DENSE[:1])


def test_lines_decode_inside_a_tff_computation():
    import tensorflow_federated as tff

    @tff.tensorflow.computation(tff.TensorType(np.str_, [None]))
    def decode(lines):
        return tf.sparse.to_dense(decode_libsvm(lines, 9)["x"])

    graph = tf.compat.v1.GraphDef()
    serialised = tff.framework.serialize_computation(decode).tensorflow
    serialised.graph_def.Unpack(graph)
    names = serialised.parameter.tensor.tensor_name, serialised.result.tensor.tensor_name
    run = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), []).prune(*names)
    np.testing.assert_array_equal(run(tf.constant(LINES)), DENSE)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lines:1: a value is not a number"):
        run(tf.constant(["1 2:x"]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
def test_a_file_reads_like_its_lines(pack, tmp_path):
    path = tmp_path / "odd [name] ü"
    path.write_bytes(pack("\n".join(LINES).encode()))
    np.testing.assert_array_equal(dense(read_svmlight(path, 9)), DENSE)


@pytest.mark.parametrize(
    "text, message",
    [
        ("1 1:1\n1 10:1\n", "c.svm:2: an index is above 9.*`num_features"),
        ("1 1:1\n 1:1 2:1\n", "c.svm:2: the row has no label"),
        ("1,2 1:1\n", "c.svm:1: the row has several labels"),
        ("1,2,3\n", "c.svm:1: this looks like CSV"),
        (None, "c.svm: the file is missing"),
    ],
)
def test_a_fault_names_the_file_and_line(text, message, tmp_path):
    if text:
        (tmp_path / "c.svm").write_text(text)
    with pytest.raises(errors.DataError, match=message):
        read_svmlight(tmp_path / "c.svm", 9)


def test_a_fault_in_a_graph_stops_it_and_quotes_nothing(tmp_path):
    (tmp_path / "c.svm").write_text("1 1:1\n1 1:" + "hid" + "den")
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        tf.function(lambda path: read_svmlight(path, 9)["y"])(tf.constant(str(tmp_path / "c.svm")))
    assert str(errors.data_error_in(raised.value.message)) == f"{tmp_path}/c.svm:2: a value is not a number"
    assert "hidden" not in raised.value.message


@pytest.mark.parametrize("seed", range(60))
def test_what_scikit_learn_writes_reads_back_the_same(seed, tmp_path):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(1, 30), random.integers(1, 10)
    multilabel, zero_based, with_qids, with_comment = random.random(4) < 0.5
    x = random.normal(size=(rows, columns)) * 10.0 ** random.integers(-30, 30 if seed % 2 else 5, (rows, columns))
    x = (x * (random.random(x.shape) < random.random())).astype(random.choice([np.float32, np.float64]))
    if multilabel:
        y = (random.random((rows, 12)) < 0.2).astype(int)
        x[~y.any(axis=1), 0] = 1  # With neither labels nor features, it would be a blank line.
    else:
        y = random.normal(size=rows) * 1000 if seed % 3 else random.integers(-(2**40), 2**40, rows)
    dump_svmlight_file(
        scipy.sparse.csr_matrix(x),
        y,
        str(tmp_path / "c.svm"),
        zero_based=bool(zero_based),
        multilabel=bool(multilabel),
        query_id=random.integers(0, 2**62, rows) if with_qids else None,
        comment="två\nrader" if with_comment else None,
    )

    found = read_svmlight(tmp_path / "c.svm", 9, multilabel=bool(multilabel))
    expected = np.zeros([rows, 10], np.float32)
    expected[:, int(not zero_based) :][:, :columns] = x
    np.testing.assert_array_equal(dense(found), expected)
    if multilabel:
        assert found["y"].to_list() == [np.flatnonzero(labels).tolist() for labels in y]
    else:
        np.testing.assert_allclose(found["y"], y, rtol=1e-15)
