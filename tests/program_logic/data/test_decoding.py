import functools

import numpy as np
import pytest
import tensorflow as tf

from program_logic import errors
from program_logic.data import faults, limits
from program_logic.data.faults import Fault
from program_logic.data.rows import Rows
from program_logic.data.svmlight import decoding
from program_logic.data.svmlight.decoding import DecodeOptions


def trace(options, each=lambda rows: (rows, faults.no_fault())):
    function = tf.function(lambda text: decoding.decode_text(text, options, each), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec([], tf.string))
    return lambda text: graph(tf.constant(text))


traced = functools.cache(trace)


def decode(text, **options):
    rows, fault = traced(DecodeOptions(**options))(text)
    assert fault.cause.numpy() == b""
    return Rows(*(part.numpy().tolist() for part in rows))


def examples(text, **options):
    rows = decode(text, **options)
    labels, pairs = iter(rows.labels), zip(rows.indices, rows.values, strict=True)
    return [
        ([next(labels) for _ in range(count)], [next(pairs) for _ in range(length)])
        for count, length in zip(rows.label_counts, rows.row_lengths, strict=True)
    ]


def fault_in(text, **options):
    _, fault = traced(DecodeOptions(**options))(text)
    return int(fault.line), fault.cause.numpy().decode()


SAME = {
    "clean": b"2 1:0.25 12:4\n-3 5:1\n",
    "no last line end": b"2 1:0.25 12:4\n-3 5:1",
    "crlf": b"2 1:0.25 12:4 \r\n-3 5:1\r\n",
    "cr": b"2 1:0.25 12:4\r-3 5:1\r",
    "doubled cr": b"2 1:0.25 12:4\r\r\n-3 5:1\r\r\n",
    "byte-order marks of joined files": "\ufeff2 1:0.25 12:4\n\ufeff-3 5:1\n".encode(),
    "spacing": b" \n\t2\t\t1:0.25  12: 4 \n\n\n -3 5:1\t\n\f\n",
    "no-break spaces": "2\u00a01:0.25\u00a012:4\n-3 5:1\u00a0\n".encode(),
    "comments": b"# 8:8\n2 1:0.25 12:4 # 7:7 na\xefve # qid:1\n  #\n-3 5:1#\xff\n",
    "spellings": b"+2.0 001:25E-2 12:+4.\n-.3e1 5:0.01e+002\n",
    "many decimals": b"2.0" + b"0" * 50 + b" 1:0.25" + b"0" * 50 + b"1 12:4\n-3 5:1\n",
    "unsorted": b"2 12:4 1:.25\n-3 5:1\n",
    "written zeros": b"2 0:0 1:0.25 6:-0.0 12:4\n-3 5:1 6:1e-99\n",
    "qids": b"2 qid:18014398509481985 1:0.25 12:4\n-3 qid:boots 5:1\n",
    "svm-light's pairs": b"2 sid:4 qid:1 cost:2 1:0.25 12:4\n-3 5:1 cost:0.5 # cost:x\n",
    "count header": b"\xef\xbb\xbf2 13 4\r\n2 1:0.25 12:4\r\n-3 5:1\r\n",
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_as_people_write_it_reads_like_a_clean_one(text):
    assert examples(text) == [([2], [(1, 0.25), (12, 4)]), ([-3], [(5, 1)])]


@pytest.mark.parametrize(
    "text, expected",
    [
        (b"", []),
        (b"\n# nothing\n", []),
        (b"4 0:2 1:3\n", [([4], [(0, 2), (1, 3)])]),
        (b"4\n5 \n6 1:1\n", [([4], []), ([5], []), ([6], [(1, 1)])]),
        (b"4\n5\n", [([4], []), ([5], [])]),
        (b"7,1 2:1\n 3:1\n4:1\n3, 9 5:1\n", [([7, 1], [(2, 1)]), ([], [(3, 1)]), ([], [(4, 1)]), ([3, 9], [(5, 1)])]),
        (b"3, 9, 4\n", [([3, 9, 4], [])]),
        (b"1,2,1 3:1\n", [([1, 2], [(3, 1)])]),
        (b"3 5 2\n0,1 4:1\n\n1 0:1\n", [([0, 1], [(4, 1)]), ([1], [(0, 1)])]),
        (b"16777217 1:1\n", [([16777217], [(1, 1)])]),
    ],
)
def test_rows_may_lack_features_and_have_any_number_of_labels(text, expected):
    assert examples(text) == expected


def test_a_row_weighs_its_cost_or_what_follows_its_label():
    assert decode(b"1 cost:2.5 qid:7 1:1 # x\n0 2:1 # cost:9\n1 qid:cost 3:1 cost:0\n").weights == [2.5, 1, 0]
    text = b"1:3 1:0.5\r\n-1:1e-1 qid:4 2:1\n0 3:1\n0,2:4#x\n2:0.5"
    assert decode(text, weighted_labels=True).weights == pytest.approx([3, 0.1, 1, 4, 0.5])
    assert examples(text, weighted_labels=True) == [
        ([1], [(1, 0.5)]),
        ([-1], [(2, 1)]),
        ([0], [(3, 1)]),
        ([0, 2], []),
        ([2], []),
    ]
    assert "weight is not" in fault_in(b"1:-2 3:1", weighted_labels=True)[1]


def test_qids_comments_and_line_numbers_are_kept_exactly():
    long_qid = b"0." + b"1" * 40
    rows = decode(b"# title\r\n1 qid:007 1:1 #a = b\xe9 \r\n\r\n0 2:1\r\nqid: " + long_qid + b" 3:1 # qid:9 # x\r\n")
    assert rows.qids == [b"007", b"", long_qid]
    assert rows.comments == [b"a = b\xe9", b"", b"qid:9 # x"]
    assert rows.lines == [2, 4, 5]


@pytest.mark.parametrize(
    "line, cause",
    [
        (b"1 4:private", "value is not a number"),
        (b"1 4:1_000", "value is not a number"),
        (b"1 4:0x10", "value is not a number"),
        (b"1 4:1 5", "expected an index:value pair"),
        (b"1 0.5 0.25", "expected an index:value pair"),
        (b"1 4:1 5:", "has no value"),
        (b"1 4: 5:1", "has no value"),
        (b"1 4:1 4:2", "`repeated_indices"),
        (b"1 4:0 9:1 4:0", "`repeated_indices"),
        (b"1 4:NaN", "not a finite number"),
        (b"1 4:-inf", "not a finite number"),
        (b"1 4:4e38", "range of float32"),
        (b"1e39 4:1", "label is not a finite number"),
        (b"nan 4:1", "label is not a finite number"),
        (b"1 -4:1", "index is not a whole number"),
        (b"1 4.5:1", "index is not a whole number"),
        (b"1 :4", "index is not a whole number"),
        (b"1 %d:1" % (limits.MAX_INDEX + 1), "`hash_buckets"),
        (b"1 " + b"9" * 25 + b":1", "`hash_buckets"),
        (b"1 4:" + b"1" * 32, "limit of 31 characters"),
        (b"private 4:1", "label is not a number"),
        (b"0,5.5 4:1", "list of labels must be whole numbers"),
        (b"5.1,3.5,1", "CSV"),
        (b"5;3;1", "CSV"),
        (b"1 0:3:1 1:7:0.5", "libffm"),
        (b"1 |f private:2", "Vowpal Wabbit"),
        (b"1 2.0 private|f a b", "Vowpal Wabbit"),
        (b"| a:1", "Vowpal Wabbit"),
        (b"1\t0.5\t2\t7", "tab-separated"),
        (b"private\theight\r", "tab-separated"),
        (b"1 0.5 2 7", "dense table"),
        (b"__label__private words", "fastText"),
        (b"@RELATION private", "ARFF"),
        (b'{"private": 1}', "JSON"),
        (b"-1:3 4:1", "`weighted_labels`"),
        (b"0.5:3 4:1", "`weighted_labels`"),
        (b"0,2:3 4:1", "`weighted_labels`"),
        (b"1:3 1:0.5", "`weighted_labels`"),
        (b"1:3 qid:1 4:1", "`weighted_labels`"),
        (b"1 cost:-1 4:1", "weight is not a number"),
        (b"1 cost:private 4:1", "weight is not a number"),
        (b"1 cost:1e39 4:1", "weight is not a number"),
        (b"1 cost:1 cost:2 4:1", "one weight at most"),
        (b"0,0,7,1", "CSV"),
        (b"private,height,width", "CSV"),
        (b"1 4:1,5", "comma"),
        (b'"1 4:1"', "quotation mark"),
        (b"1 4:1 qid:private", "straight after the label"),
        (b"1 qid: 4:1", "qid needs a value"),
        ("1 4:1".encode("utf-16"), "UTF-8"),
        ("1 4:1".encode("utf-16-le"), "UTF-8"),
        (b"1 qid:\xe9 4:1", "UTF-8"),
    ],
)
def test_a_fault_gives_its_line_and_cause_and_quotes_nothing(line, cause):
    found_line, found_cause = fault_in(b"1 1:1\n\n# fine\n" + line + b"\n1 also bad\n")
    assert found_line == 4
    assert cause in found_cause
    assert "private" not in found_cause


@pytest.mark.parametrize("text", [b"1 2 3\n", b"3 9 2\n0 1:1\n1 1:1\n", b"1 9 2\n0 1:1\n1 1:1\n"])
def test_a_count_header_must_fit_the_file(text):
    line, cause = fault_in(text)
    assert line == 1 and "count header" in cause


def test_repeated_indices_can_be_summed_or_overwritten():
    text = b"1 5:1 2:8 5:2 2:-8 5:4\n1 5:1 5:0\n"
    assert examples(text, repeated_indices="sum") == [([1], [(5, 7)]), ([1], [(5, 1)])]
    assert examples(text, repeated_indices="last", max_index=None) == [([1], [(2, -8), (5, 4)]), ([1], [])]
    assert "finite" in fault_in(b"1 5:3e38 5:3e38", repeated_indices="sum")[1]


def test_without_a_highest_index_all_64_bits_are_kept():
    indices = [3, 10**18 + 1, 2**63 - 1, 2**63, 10**19 + 7, 2**64 - 1]
    options = {"max_index": None, "repeated_indices": "last"}
    rows = decode(b"1 " + b" ".join(b"%d:1" % index for index in indices), **options)
    assert sorted(index % 2**64 for index in rows.indices) == indices
    assert fault_in(b"1 %d:1" % 2**64, **options) == (1, "an index does not fit in 64 bits")


def test_where_the_pieces_are_cut_changes_nothing(monkeypatch):
    text = b"3 99 2\r\n1 1:1 22:0.125 33:3 44:4 55:5\r\n\r\n0 qid:q 2:1 # note\r1,0 3:1\r\n"
    expected = decode(text)
    monkeypatch.setattr(decoding, "PIECE_BYTES", 8)
    in_pieces = trace(DecodeOptions())
    for shift in range(9):
        rows, fault = in_pieces(b" " * shift + text)
        assert (Rows(*(part.numpy().tolist() for part in rows)), fault.cause.numpy()) == (expected, b"")
        assert int(in_pieces(b" " * shift + text + b"\r\n1 bad")[1].line) == 7


def test_results_of_any_structure_are_joined_and_their_faults_reported():
    def each(rows):
        return {"pairs": tf.stack([rows.lines, -rows.lines], axis=1)}, decoding.label_faults(rows)

    decode_pairs = trace(DecodeOptions(), each)
    count = decoding.PIECE_BYTES // 4
    result, _ = decode_pairs(b"1 2:3\n" * count)
    np.testing.assert_array_equal(result["pairs"], np.arange(1, count + 1)[:, None] * [1, -1])
    assert decode_pairs(b"")[0]["pairs"].shape == (0, 2)
    _, fault = decode_pairs(b"1 2:3\n" * count + b"2:3\n")
    assert (int(fault.line), fault.cause.numpy()) == (count + 1, b"the row has no label")


def test_a_line_past_the_limit_is_refused_even_as_a_comment(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(decoding, "PIECE_BYTES", 300)
    limited = trace(DecodeOptions())
    assert limited(b"1\n1 #" + b"x" * 997 + b"\n")[1].cause.numpy() == b""
    for line in b"1 #" + b"x" * 998, b"#" * 5000, b"1" + b" 1:1" * 5000:
        _, fault = limited(b"1\n" + line + b"\n1\n")
        assert (int(fault.line), fault.cause.numpy().decode()) == (2, limits.LINE_TOO_LONG)


def test_decode_lines_gives_a_row_for_every_line_or_none():
    rows, fault = decoding.decode_lines([b"1 2:3\r\n", b"", b"# note", b"4:5"], DecodeOptions())
    assert (rows.row_lengths.numpy().tolist(), fault.cause.numpy()) == ([1, 0, 0, 1], b"")
    assert decoding.decode_lines(tf.zeros([0], tf.string), DecodeOptions())[0].lines.shape == (0,)

    rows, fault = decoding.decode_lines([b"1,2 2:3", b"2:3\n4:5"], DecodeOptions())
    assert (int(fault.line), fault.cause.numpy()) == (2, b"one example holds several lines")
    assert [len(part) for part in rows] == [0] * len(rows)


def test_the_earliest_fault_wins_and_survives_an_assertion():
    def fault(line, cause):
        return Fault(tf.constant(line, tf.int64), tf.constant(cause))

    first = faults.first_fault(faults.no_fault(), fault(9, "late"), fault(3, "early"), fault(3, "tied"))
    assert faults.describe_fault("f", first).numpy() == b"f:3: early"
    faults.assert_no_fault("f", faults.no_fault())
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        faults.assert_no_fault(tf.constant(["a", "b", "c"]), fault([0, 0, 5], ["", "missing", "bad"]))
    assert str(errors.data_error_in(raised.value.message)) == "b: missing"
