import contextlib

import ml_dtypes
import numpy as np
import pytest

from program.runtimes.workers import messages

TENSORS = [
    np.float32(1.5),
    np.arange(12).reshape(3, 4).T,
    np.zeros((0, 3), np.int32),
    np.array([True, False, True]),
    np.array([1.5, -2], ml_dtypes.bfloat16),
    np.array([[b"", b"a\0"], [b"\xff", "é".encode()]], object),
    np.array(b"one\0", object),
    np.array([], object),
]


def test_a_message_comes_back_as_it_was_sent():
    fields, tensors = messages.decode(messages.encode({"name": "é\udcff"}, TENSORS))
    assert fields == {"name": "é\udcff"}
    for found, sent in zip(tensors, TENSORS, strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_a_damaged_message_is_refused_or_read_and_does_nothing_else():
    whole, random = messages.encode({"id": 1}, TENSORS), np.random.default_rng(0)
    for size in range(len(whole) - 8):
        with pytest.raises(messages.Malformed):
            messages.decode(whole[:size])
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice(list(b'-9e.[]"{},:0'))
        with contextlib.suppress(messages.Malformed):
            assert sum(tensor.size for tensor in messages.decode(bytes(damaged)).tensors) < len(whole)


def test_another_partys_text_stays_on_its_line():
    assert messages.printable("a\nb\x1b[2J é") == r"a\nb\x1b[2J é"
