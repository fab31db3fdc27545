import collections
import json
import math

import numpy as np
import pytest
import tensorflow as tf
import yaml

from program_logic import errors
from program_logic.data.features import builtin_functions, names
from program_logic.data.features.feature_config import TOKEN_BUCKETS, parse_feature_config
from program_logic.data.features.features import Features
from program_logic.data.svmlight import decoding


def build(config="[]", functions=None, **settings):
    config = parse_feature_config(yaml.safe_load(config))
    return Features(config=config, preprocessing_keys_to_fns=functions or {}, **settings)


def transform(features, *lines):
    rows, fault = decoding.decode_lines(tf.constant(lines, tf.string), features.decode_options)
    assert fault.cause == b""
    return features.transform(rows)


def columns(features, *lines):
    """Each line's columns, as {column: value}."""
    rows, fault = transform(features, *lines)
    assert fault.cause.numpy() == b""
    found = [collections.Counter() for _ in lines]
    owners = np.repeat(range(len(lines)), rows.row_lengths.numpy())
    for row, column, value in zip(owners, rows.indices.numpy(), rows.values.numpy(), strict=True):
        found[row][int(column)] += float(value)
    return [dict(row) for row in found]


def named(features, *lines):
    return [{features.column_name(c): round(v, 5) for c, v in row.items()} for row in columns(features, *lines)]


def fault_of(features, *lines):
    fault = transform(features, *lines)[1]
    return f"{fault.line.numpy()}: {fault.cause.numpy().decode()}"


def tokens(*words, buckets=TOKEN_BUCKETS):
    return collections.Counter(tf.strings.to_hash_bucket_fast(list(words), buckets).numpy().tolist())


def test_without_settings_rows_are_left_as_they_are():
    rows, _ = decoding.decode_lines(tf.constant(["1 0:2 7:3"]), Features().decode_options)
    assert all(before is after for before, after in zip(rows, Features().transform(rows)[0], strict=True))


def test_hash_buckets_keep_low_indices_and_spread_high_ones():
    features = Features(hash_buckets=64)
    assert columns(features, "1 0:1 63:2") == [{0: 1, 63: 2}]
    [row] = columns(features, "1 " + " ".join(f"{n << 54}:1" for n in range(1024)))
    assert sorted(row) == list(range(64)) and max(row.values()) < 40


def test_hash_buckets_follow_the_documented_formula():
    def bucket(index, size):
        z = index // size
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return (index + (z ^ z >> 31)) % 2**64 % size

    indices = [1000, 5_000_000_000, 2**63 - 1, 2**63, 2**64 - 1]
    found = columns(Features(hash_buckets=1000), *(f"1 {index}:1" for index in indices))
    assert found == [{bucket(index, 1000): 1} for index in indices]


def test_high_indices_can_be_ignored():
    features = Features(num_features=5, ignore_high_indices=True)
    assert columns(features, f"1 5:1 6:2 {2**64 - 1}:3", "0 9:1", "1 0:4") == [{5: 1}, {}, {0: 4}]


@pytest.mark.parametrize(
    "settings", [{"hash_buckets": 0}, {"num_features": 2**40}, {"hash_buckets": 8, "num_features": 8}]
)
def test_impossible_widths_are_refused(settings):
    with pytest.raises(errors.UserError, match="`hash_buckets"):
        Features(**settings)


NUMERIC = """
- {name: f_1, preprocessing_info: [{fn: natural_log, args: {shift: 2}}]}
- {name: f_2-3, preprocessing_info: [{fn: clip, args: {max_value: 4}}, {fn: scale, args: {factor: 0.5}}]}
- {name: f_4, trainable: false}
- {name: f_5}
- {name: f_5, node_name: size, preprocessing_info: [{fn: bucketize, args: {boundaries: [1, 10]}}]}
- {name: f_6-7, preprocessing_info: [{fn: scale, args: {offset: -1}}]}
"""


def test_numeric_built_ins_with_other_indices_passing_through():
    assert named(build(NUMERIC), "1 1:3 2:9 3:-2 4:7 5:10 6:1 7:3 8:8", "0") == [
        {"f_1": round(math.log(5), 5), "f_2": 2, "f_3": -1, "f_5": 10, "size[2]": 1, "f_7": 2, "f_8": 8},
        {"f_1": round(math.log(2), 5), "size[0]": 1, "f_6": -1, "f_7": -1},
    ]


def test_writing_the_zeros_out_changes_nothing():
    features = build(NUMERIC + "- {name: f_8-9, preprocessing_info: [{fn: cosine}]}", {"cosine": lambda x: tf.cos(x)})
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 20, (50, 11)) * (rng.random((50, 11)) < 0.4)
    written = ["1 " + " ".join(f"{i}:{v}" for i, v in enumerate(row)) for row in dense]
    sparse = ["1 " + " ".join(f"{i}:{v}" for i, v in enumerate(row) if v) for row in dense]
    found = columns(features, *sparse)
    assert found == columns(features, *written)
    assert [row[features.offset + 9] for row in found] == pytest.approx(np.cos(dense[:, 9]), abs=1e-6)


def test_a_wide_range_stays_sparse_if_its_function_keeps_zero():
    config = "[{name: f_0-50000000, preprocessing_info: [{fn: %s}]}]"
    assert named(build(config % "natural_log"), "1 49999999:1") == [{"f_49999999": round(math.log(2), 5)}]
    assert named(build(config % "root", {"root": lambda x: x**0.5}), "1 3:4", "1", "1 9:9") == [
        {"f_3": 2},
        {},
        {"f_9": 3},
    ]
    with pytest.raises(errors.UserError, match="limit of 10,000 values"):
        build(config % "natural_log, args: {shift: 2}")


def test_named_indices_are_preprocessed_before_hashing():
    features = build(f"[{{name: f_{2**40}, preprocessing_info: [{{fn: scale, args: {{factor: 3}}}}]}}]", hash_buckets=9)
    assert columns(features, f"1 {2**40}:2") == columns(Features(hash_buckets=9), f"1 {2**40}:6")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        (b"docid = GX004-93-7097963 inc = 0.0428 q = shoes", "shoes"),
        (b'q="red  shoes" n=1', "red  shoes"),
        (b'some words q = "a = b # c"', "a = b # c"),
        (b'title="x q=inside" faq=other q=outside', "outside"),
        (b"q= n=2", ""),
        (b"q= spaced n=2", "spaced"),
        (b"q = http://example.org/?a=b", "http://example.org/?a=b"),
        (b'disk=5" n=caf\xe9\tq=caf\xc3\xa9', "café"),
        (b"q is absent", "default"),
    ],
)
def test_fields_are_read_from_comments(comment, expected):
    features = build("[{name: q, dtype: string, serving_info: {default_value: default}}]")
    values, fault = features.read_fields(
        tf.constant(["", ""]), tf.constant([b"", comment]), tf.constant([1, 2], tf.int64)
    )
    assert fault.cause == b""
    assert values["q"].numpy().tolist() == [b"default", expected.encode()]


FIELDS = """
- {name: price, dtype: float, serving_info: {default_value: 2.5}}
- {name: count, dtype: int64, serving_info: {required: true}}
- {name: extra, dtype: float, trainable: false}
"""


def test_numeric_fields_and_their_defaults():
    found = named(build(FIELDS), "1 3:1 #count = 4 price=-1e1", "1 # count=3.0 price=")
    assert found == [{"price": -10, "count": 4, "f_3": 1}, {"price": 2.5, "count": 3}]


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        ("price=1", "the required field count is missing"),
        ("count=1.5", "count is not a whole number"),
        ("count=1 price=secret", "price is not a number"),
        ("count=1 price=1e300", "price is not a finite"),
        ("count=1 count=2", "count has more than one value"),
        ('count="1', "count has no closing quotation mark"),
        ("count=1 extra=secret", "extra is not a number"),
    ],
)
def test_a_bad_field_is_a_fault_with_its_line(comment, cause):
    found = fault_of(build(FIELDS), "1 # count=1", f"1 # {comment}", "1")
    assert found.startswith("2: ") and cause in found and "secret" not in found


def test_required_fields_only_leaves_other_fields_unparsed():
    features = build(FIELDS, required_fields_only=True)
    assert named(features, "1 # count=1 extra=words") == [{"price": 2.5, "count": 1}]
    assert "required" in fault_of(features, "1")


def test_text_becomes_tokens_and_padding_is_none():
    steps = """[{fn: preprocess_text, args: {to_lower: true, remove_punctuation: true, replace_with_whitespace: true}},
        {fn: split_and_pad_string, args: {split_char: " ", max_length: 3}}]"""
    features = build(f"[{{name: q, dtype: string, preprocessing_info: {steps}}}]")
    found = columns(features, '1 # q="Red,red ÉTÉ! dropped"', "1 2:5 # q=One", "1")
    assert found == [tokens("red", "red", "été"), {**tokens("one"), TOKEN_BUCKETS + 2: 5}, {}]


def test_unsplit_text_is_split_at_spaces_and_split_text_is_not():
    plain = build("[{name: q, dtype: string, hash_buckets: 99}]")
    assert columns(plain, '1 # q="new york"') == [tokens("new", "york", buckets=99)]
    split = build("[{name: q, dtype: string, preprocessing_info: [{fn: split_and_pad_string}]}]")
    assert columns(split, '1 # q="new york,,rome"') == [tokens("new york", "rome")]


VOCABULARY = tf.constant([f"word{n}" for n in range(500)])


def first_characters(text, count):
    assert text.shape == [1]
    return tf.strings.bytes_split(text[0])[:count]


def test_custom_functions_see_one_example_in_the_listed_order():
    shapes = []

    def tag(text):
        shapes.append(text.shape)
        return tf.strings.split(tf.strings.reduce_join(text, axis=1, separator="+ "))

    def length_if_long(text):
        length = tf.strings.length(text)
        if length[0] > 3:
            return length
        return length * 0

    functions = {
        "first": first_characters,
        "tag": tag,
        "long": length_if_long,
        "known": lambda x: tf.equal(x, VOCABULARY),
    }
    features = build(
        """
        - name: a
          dtype: string
          preprocessing_info: [{fn: first, args: {count: 2}}, {fn: preprocess_text, args: {to_lower: true}}]
        - {name: b, dtype: string, preprocessing_info: [{fn: split_and_pad_string, args: {max_length: 2}}, {fn: tag}]}
        - {name: c, dtype: string, preprocessing_info: [{fn: long}, {fn: scale, args: {factor: 2}}]}
        - {name: c, node_name: word, dtype: string, preprocessing_info: [{fn: known}]}
        """,
        functions,
    )
    b, c = TOKEN_BUCKETS, 2 * TOKEN_BUCKETS
    shifted = {b + column: n for column, n in tokens("x+", "y").items()}
    found = columns(features, "1 # a=XYZ b=x,y c=word7", "1 # a=Q b=x,y c=ab", "1 # a=XYZ b=x,y")
    assert found == [
        {**tokens("x", "y"), **shifted, c: 10, c + 8: 1},
        {**tokens("q"), **shifted},
        {**tokens("x", "y"), **shifted},
    ]
    assert shapes == [[1, 2]]
    assert columns(features) == []


@pytest.mark.parametrize(
    "function", [tf.strings.to_number, lambda x: tf.strings.as_string(tf.range(tf.strings.to_number(x[0])))]
)
def test_a_failing_custom_function_gives_its_line_and_quotes_nothing(function):
    features = build("[{name: n, dtype: string, preprocessing_info: [{fn: number}]}]", {"number": function})
    for position in (0, 4, 9):
        lines = [f"1 # n={n // 2}" for n in range(9)] + ["1 # n=secret2"]
        lines[position] = "1 # n=secret"
        assert (
            fault_of(features, *lines)
            == f"{position + 1}: preprocessing (number) fails on this row's value of the feature n"
        )


@pytest.mark.parametrize(
    "config",
    [
        "[{name: f_1, preprocessing_info: [{fn: natural_log}]}]",
        "[{name: f_1-9, preprocessing_info: [{fn: natural_log}]}]",
        "[{name: f_1, preprocessing_info: [{fn: natural_log}, {fn: bucketize, args: {boundaries: [1]}}]}]",
        "[{name: f_1, preprocessing_info: [{fn: natural_log}, {fn: clip, args: {min_value: 0}}]}]",
        "[{name: f_0-1, preprocessing_info: [{fn: root}]}]",
    ],
)
def test_nan_from_a_function_is_a_fault_with_its_line(config):
    found = fault_of(build(config, {"root": lambda x: tf.sqrt(x) + 1}), "1 1:2", "1", "1 1:-3", "1 1:-4")
    assert found.startswith("3: preprocessing gives NaN or infinity for the feature f_")


COUNTER = tf.Variable(0.0)
BAD_FUNCTIONS = {
    "python": lambda x: tf.py_function(lambda y: y, [x], tf.float32),
    "numpy": lambda x: x.numpy(),
    "variable": lambda x: x + COUNTER,
    "random": lambda x: tf.cond(x[0] > 0, lambda: tf.random.uniform([1]), lambda: x),
    "nothing": lambda x: None,
    "varying": lambda x: tf.range(x[0]),
    "needy": lambda x, amount: x,
}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("fn: natural_lg", "unknown function. Did you mean 'natural_log'"),
        ("fn: natural_log, args: {shft: 1}", "unknown argument 'shft'. Did you mean 'shift'"),
        ("fn: needy, args: {amont: 1}", "Did you mean 'amount'"),
        ("fn: needy", "missing a required argument: 'amount'"),
        ("fn: clip, args: {max_value: high}", "max_value must be a number"),
        ("fn: bucketize, args: {boundaries: [2, 1]}", "ascending"),
        ("fn: preprocess_text", "takes text"),
        ("fn: python", "cannot be saved.*PyFunc"),
        ("fn: numpy", "cannot be saved.*AttributeError"),
        ("fn: variable", "cannot be saved.*variable"),
        ("fn: random", "cannot be saved.*RandomUniform"),
        ("fn: nothing", "must return one tensor"),
        ("fn: varying", "fixed shape"),
    ],
)
def test_a_bad_step_is_refused_when_the_features_are_built(step, message):
    with pytest.raises(errors.UserError, match=f"feature f_1: .*{message}"):
        build(f"[{{name: f_1, preprocessing_info: [{{{step}}}]}}]", BAD_FUNCTIONS)


def test_an_index_cannot_be_both_trained_and_left_out():
    with pytest.raises(errors.UserError, match="feature f_3: it is not trainable"):
        build("[{name: f_1-5}, {name: f_3, trainable: false}]")


def test_settings_are_json():
    settings = json.loads(json.dumps(build(NUMERIC, {"unused": abs}, num_features=9).settings()))
    assert settings["num_features"] == 9 and settings["config"]["features"][0]["steps"][0]["args"] == {"shift": 2}


def test_quotation_marks_can_be_removed_and_other_punctuation_kept():
    text = tf.constant(['"It\'s", ok'])
    assert builtin_functions.preprocess_text(text, remove_quotes=True).numpy().tolist() == [b"Its, ok"]
    assert builtin_functions.ON_TEXT["remove_quotes"](text).numpy().tolist() == [b"Its, ok"]


def test_features_come_back_from_their_settings_and_name_what_spans_columns():
    buckets = {"name": "f_2", "preprocessing_info": [{"fn": "bucketize", "args": {"boundaries": [1, 2]}}]}
    config = parse_feature_config([{"name": "title", "dtype": "string", "hash_buckets": 4}, buckets])
    features = Features(hash_buckets=9, config=config, weighted_labels=True)
    assert Features.from_settings(json.loads(json.dumps(features.settings()))) == features
    assert features.groups() == [("title", range(4)), ("f_2", range(4, 7))]


def test_a_missing_value_becomes_its_centre_and_a_flag():
    features = Features(num_features=3, missing_values=["-999"], centres=[(1, 7.5, True), (2, 4, False), (3, 0, True)])
    lines = ["1 1:NaN 2:? 3:-999.0 # 1:nan", "1 0:na 1:2 3:-998"]
    rows, fault = features.transform(decoding.decode_lines(lines, features.decode_options)[0])
    found = [features.column_name(column) for column in rows.indices]
    assert (fault.cause.numpy(), features.width, rows.row_lengths.numpy().tolist()) == (b"", 6, [4, 2])
    assert list(zip(found, rows.values.numpy(), strict=True)) == [
        ("f_1", 7.5),
        ("f_2", 4),
        ("f_1 (missing)", 1),
        ("f_3 (missing)", 1),
        ("f_1", 2),
        ("f_3", -998),
    ]
    assert b"`missing_values=nan`" in decoding.decode_lines(lines, Features().decode_options)[1].cause.numpy()


@pytest.mark.parametrize(
    ("content", "uses_zero", "expected"),
    [
        (b"\xef\xbb\xbfage\r\n24h urine\r\n\r\n", False, ["f_0", "age", "24h urine"]),
        (b"a\n\nc", False, ["a", "f_1", "c"]),
        (b"a\nb\nc\nd", True, ["a", "b", "c"]),
        (b"0\tage\tq\n2\tblood group\ti\n", False, ["age", "f_1", "blood group"]),
        (b"2: b\n1, a", True, ["f_0", "a", "b"]),
    ],
)
def test_indices_take_names_from_a_list_or_a_map(content, uses_zero, expected):
    features = Features(names=names.parse_names(content, 2, uses_zero))
    assert [features.column_name(column) for column in range(3)] == expected
    with pytest.raises(errors.UserError, match="has 2 names, and the indices go from 0 to 2"):
        names.parse_names(b"a\nb", 2, True)
