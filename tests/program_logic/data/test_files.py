import bz2
import gzip
import lzma
import random
import subprocess
import sys

import pytest
import tensorflow as tf

from program_logic import errors
from program_logic.data import limits
from program_logic.data.svmlight import files, streaming

TEXT = b"1 3:0.5 8:2\n0 4:1\n"
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.fixture(scope="module")
def in_graph():
    graph = tf.function(files.read_file, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))

    def read(path):
        contents, fault = graph(tf.constant(path))
        return contents.numpy(), fault.cause.numpy().decode()

    return read


@pytest.fixture(params=["in a graph", "in process"])
def read(request, in_graph):
    return in_graph if request.param == "in a graph" else files.read_in_process


@pytest.fixture
def write(tmp_path):
    def write(contents, name="client [1] é*"):
        (tmp_path / name).write_bytes(contents)
        return str(tmp_path / name)

    return write


def test_plain_and_gzip_files_read_the_same_whatever_their_name(read, write):
    assert read(write(TEXT)) == read(write(gzip.compress(TEXT))) == read(write(TEXT, "plain.gz")) == (TEXT, "")
    assert read(write(b"")) == read(write(gzip.compress(b""))) == (b"", "")


def test_every_gzip_member_is_read_also_after_an_empty_one(read, write):
    noise = random.Random(0).randbytes(1_200_000)  # Large enough for its size to be checked first.
    for members in [b"", TEXT, b"", b"", TEXT, b""], [noise, b"", TEXT, b""]:
        assert read(write(b"".join(map(gzip.compress, members)))) == (b"".join(members), "")


def test_a_gzip_file_cut_anywhere_or_damaged_is_a_fault(read, write):
    member = gzip.compress(TEXT)
    named = member[:3] + bytes([gzip.FNAME]) + member[4:10] + b"name\0" + member[10:]
    whole = named + gzip.compress(TEXT, compresslevel=0)
    cuts = [whole[:length] for length in range(len(whole)) if length not in (1, len(named))]
    for contents in [*cuts, member[:-8] + b"\0\0\0\0" + member[-4:], member + b"junk"]:
        assert read(write(contents, "client.gz")) == (b"", "the archive is truncated or damaged")


@pytest.mark.parametrize("kind", ["bz2", "xz"])
def test_bzip2_and_xz_read_in_process_only(kind, in_graph, write):
    packed = PACKERS[kind](TEXT)
    assert files.read_in_process(write(packed)) == (TEXT, "")
    contents, cause = in_graph(write(packed))
    assert contents == b"" and "repack it with gzip" in cause
    for contents in packed[:-1], packed[:20], packed[:30] + b"\xff" * 4 + packed[34:]:
        assert files.read_in_process(write(contents)) == (b"", "the archive is truncated or damaged")


def test_a_missing_file_or_a_folder_is_a_fault(read, tmp_path):
    for path in tmp_path / "absent", tmp_path:
        contents, cause = read(str(path))
        assert contents == b"" and "missing or cannot be read" in cause


REFUSE_UNDER_A_CAP = """
import resource, sys
import tensorflow as tf
from program_logic.data import faults
from program_logic.data.svmlight import decoding
from program_logic.data.svmlight import files

def read_both_ways(path):
    return files.read_in_process(path)[1], graph(tf.constant(path))[1].cause.numpy().decode()

def decode(path):
    each = lambda rows: (rows.values, faults.no_fault())
    return decoding.decode_text(graph(tf.constant(path))[0], decoding.DecodeOptions(), each)[1].cause.numpy()

graph = tf.function(files.read_file, autograph=False)
read_both_ways(sys.executable + "-absent")
in_use = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**31,) * 2)
print(*read_both_ways(sys.argv[1]), *read_both_ways(sys.argv[2]), decode(sys.argv[3]).decode(), sep="\\n")
"""


def test_input_past_the_limits_is_refused_under_a_cap_on_memory_and_time(write, pytestconfig):
    huge = write(b"", "huge")
    with open(huge, "wb") as file:
        file.truncate(64 * 2**30)  # Sparse, so it takes no disk.
    bomb = write(gzip.compress(b"1" * 2**24) * 512, "bomb.gz")
    one_line = write(gzip.compress(b" 1:1" * 2**20) * 32, "line.gz")
    command = [sys.executable, "-c", REFUSE_UNDER_A_CAP, huge, bomb, one_line]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=pytestconfig.rootpath)
    assert done.stdout.splitlines() == [limits.FILE_TOO_LARGE] * 4 + [limits.LINE_TOO_LONG], done.stderr


def streamed(path):
    return [row for batch in streaming.row_batches(path) for row in zip(batch.numbers, batch.lines, strict=True)]


@pytest.mark.parametrize("batch_bytes", [1, 7, 2**20])
def test_streaming_gives_rows_as_written_with_their_line_numbers(batch_bytes, write, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_BYTES", batch_bytes)
    text = b"\xef\xbb\xbf3 9 2\r\n1 1:1 \r\n# \xe9\r\n\r\n0 2:1 # x\r1 3:1"
    assert streamed(write(lzma.compress(text))) == [(2, b"1 1:1 \r\n"), (5, b"0 2:1 # x\r"), (6, b"1 3:1")]


def test_streaming_refuses_truncation_a_wrong_count_and_an_endless_line(write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 100)
    cases = {gzip.compress(TEXT)[:-2]: "f: .*truncated", b"3 9 2\n" + TEXT: "f:1: .*count", TEXT + b"1" * 101: "f:3: "}
    for contents, message in cases.items():
        with pytest.raises(errors.DataError, match=message):
            streamed(write(contents, "f"))
