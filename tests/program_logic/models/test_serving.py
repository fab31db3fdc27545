import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
import yaml

from program_logic import errors
from program_logic.data.features.feature_config import parse_feature_config
from program_logic.data.features.features import Features
from program_logic.data.svmlight import decoding, parsing
from program_logic.models import serving
from program_logic.models.model import Model, ModelSpec, Weights

CONFIG = """
- {name: f_1, preprocessing_info: [{fn: scale, args: {offset: 1}}], serving_info: {name: first}}
- {name: f_2-3, serving_info: {name: pair}}
- {name: price, dtype: float, serving_info: {name: cost, default_value: 2}}
- {name: size, dtype: string, preprocessing_info: [{fn: number}], serving_info: {required: true}}
"""


def linear(features, table):
    """A regression model whose score is the weighted sum of its columns."""
    weights = Weights((np.float32(table)[:, None], np.zeros(1, np.float32)), (np.zeros(0, np.float32),))
    return Model(ModelSpec("regression", len(table)), features), weights


def proto(**lists):
    example = tf.train.Example()
    for key, values in lists.items():
        kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0])]
        getattr(example.features.feature[key], kind).value.extend(values)
    return example.SerializeToString()


def served(signatures, **inputs):
    [(name, values)] = inputs.items()
    signature = signatures["serving_default" if name == "lines" else "serving_tfrecord"]
    return signature(**{name: tf.constant(values, tf.string)})["prediction"].numpy().tolist()


@pytest.fixture(scope="module")
def configured():
    config = parse_feature_config(yaml.safe_load(CONFIG))
    features = Features(config=config, preprocessing_keys_to_fns={"number": tf.strings.to_number})
    # price, size, then indices 0 to 4.
    return linear(features, [1e4, 1e5, 0.5, 1, 10, 100, 1000])


@pytest.fixture(scope="module")
def folder(configured, tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "model"
    serving.export_model(path, *configured)
    return path


@pytest.fixture(scope="module")
def signatures(folder):
    loaded = tf.saved_model.load(str(folder))
    yield loaded.signatures


def test_lines_need_no_labels_and_unseen_indices_are_ignored(signatures):
    unseen = f"5:9 {2**31}:9 {2**63 - 1}:9 {2**63}:9 {2**64}:9 {10**40}:-1.5e3"
    lines = ["1 1:2 2:4 3:5 4:6 # price=7 size=8", f"0:1 {unseen} # size=1\n", "0,1 qid:3 #size = 0"]
    assert served(signatures, lines=lines) == [876543, 120001.5, 20001]
    assert served(signatures, lines=[f"4:1 {10**30}:9#size=1"]) == [121001]
    assert served(signatures, lines=[]) == []


def test_protos_give_indices_as_lists_or_by_serving_name(signatures):
    protos = [
        proto(indices=[4, 1, 2, 3], values=[6.0, 2.0, 4.0, 5.0], cost=[7.0], size=[b"8"]),
        proto(
            first=[2.0], pair=[4.0, 5.0], indices=[4, -1, 2**63 - 1], values=[6.0, 9.0, 9.0], cost=[7.0], size=[b"8"]
        ),
        proto(size=[b"0"], other=[1]),
    ]
    assert served(signatures, protos=protos) == [876543, 876543, 20001]
    assert served(signatures, protos=[]) == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2:secret # size=1", "a value is not a number"),
        (f"1 {10**30}:secret # size=1", "a value is not a number"),
        ("1 2:1", "the required field size is missing"),
        ("1 2:1 # size=secret", r"preprocessing \(number\) fails"),
        ("1 4:3e38 # size=1", "the values are too large"),
    ],
)
def test_a_bad_line_is_an_error_that_says_which(signatures, line, cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"lines:2: {cause}") as raised:
        served(signatures, lines=["# size=1", line])
    assert "secret" not in raised.value.message.partition("assertion failed")[2]


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"size": None}, "the required field size is missing"),
        ({"indices": [1, 2], "values": [1.0]}, "indices and values differ in length"),
        ({"values": [1.0]}, "indices and values differ in length"),
        ({"indices": [4], "values": [float("nan")]}, "a value is not a finite number"),
        ({"indices": [1], "values": [1.0], "first": [1.0]}, "an index is repeated"),
        ({"pair": [1.0]}, "pair must hold 2 values"),
        ({"cost": [1.0, 2.0]}, "the field cost has more than one value"),
        ({"cost": [float("inf")]}, "the field cost is not a finite"),
    ],
)
def test_a_bad_proto_is_an_error_that_says_which(signatures, lists, cause):
    bad = proto(**{key: values for key, values in ({"size": [b"1"]} | lists).items() if values})
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"protos:2: {cause}"):
        served(signatures, protos=[proto(size=[b"1"]), bad])


def test_hashing_and_repeats_are_served_as_trained(tmp_path):
    features = Features(hash_buckets=100, repeated_indices="sum")
    serving.export_model(tmp_path, *linear(features, range(100)))
    loaded = tf.saved_model.load(str(tmp_path))
    indices = [7, 2**40, 2**64 - 5]
    rows, _ = decoding.decode_lines([f"{index}:1" for index in indices], features.decode_options)
    expected = (3 * features.transform(rows)[0].indices.numpy()).tolist()
    assert served(loaded.signatures, lines=[f"{index}:1 {index}:2" for index in indices]) == expected
    signed = np.uint64(indices).astype(np.int64).tolist()
    assert served(loaded.signatures, protos=[proto(indices=[i, i], values=[1.0, 2.0]) for i in signed]) == expected


def test_a_model_reads_back_and_a_later_release_has_its_own_weights(configured, folder, tmp_path):
    model, weights = configured
    doubled = tf.nest.map_structure(lambda value: 2 * value, weights)
    serving.export_model(tmp_path / "later", model, doubled)
    for path, expected in ((folder, weights), (tmp_path / "later", doubled)):
        spec, found = serving.read_model(path)
        assert spec == model.spec
        tf.nest.map_structure(np.testing.assert_array_equal, found, expected)
    assert serving.read_record(folder).features == json.loads(json.dumps(model.features.settings()))


def test_equal_weights_give_equal_files_in_a_first_export_and_a_later_one(configured, folder, tmp_path):
    model, weights = configured
    again = Model(model.spec, model.features)
    for export in tmp_path / "first", tmp_path / "later":
        serving.export_model(export, again, weights)
        for file in [folder / "saved_model.pb", *(folder / "variables").iterdir()]:
            assert file.read_bytes() == (export / file.relative_to(folder)).read_bytes()


def test_the_files_do_not_depend_on_whether_training_traced_the_decoder_first(tmp_path):
    for name in "alone", "after":
        parsing._mender.cache_clear()
        if name == "after":
            with tf.Graph().as_default():  # As TFF traces it.
                decoding.decode_lines(["1 1:1"], decoding.DecodeOptions())
        model = Model(ModelSpec("binary", 3, labels=(0.0, 1.0)))
        serving.export_model(tmp_path / name, model, model.initial_weights())
    assert (tmp_path / "alone/saved_model.pb").read_bytes() == (tmp_path / "after/saved_model.pb").read_bytes()


def test_a_model_holds_no_path_of_this_machine(folder):
    content = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    for path in (folder.parent, pathlib.Path(__file__).parents[2], pathlib.Path(tf.__file__).parent, ".py"):
        assert str(path).encode() not in content


def test_a_write_that_fails_raises_an_os_error(configured, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="directory"):
        serving.export_model(tmp_path / "file" / "model", *configured)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("assets.extra/fedlight.json", lambda old: old.replace(b'version": ', b'version": 9'), "model format 9"),
        ("assets.extra/fedlight.json", lambda old: old[:20], "damaged"),
        ("variables/variables.data-00000-of-00001", lambda old: bytes(len(old)), "damaged"),
        ("variables/variables.index", lambda old: b"", "damaged"),
    ],
)
def test_a_model_that_cannot_be_read_gets_a_message(folder, tmp_path, file, damage, message):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / file).write_bytes(damage((copy / file).read_bytes()))
    with pytest.raises(errors.UserError, match=message):
        serving.read_model(copy)


def test_the_output_folder_is_not_the_model(folder):
    with pytest.raises(errors.UserError, match=f"Did you mean {folder}"):
        serving.read_model(folder.parent)
