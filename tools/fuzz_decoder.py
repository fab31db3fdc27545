"""Compares the decoder with a plain Python reading of docs/data-format.md, on mutated files.

    python -m tools.fuzz_decoder --seconds=60 --seed=0

It prints each disagreement and exits 1 if there was one. A crash of the decoder, or a hang, ends it with a traceback.
"""

import argparse
import collections
import faulthandler
import itertools
import random
import re
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from program_logic.data import faults
from program_logic.data.rows import Rows
from program_logic.data.svmlight import decoding

# A row is (line, labels, qid, {index: value}, comment). A reading is all rows, or the line of the first fault.
Row = tuple[int, list[float], bytes, dict[int, float], bytes]
Reading = list[Row] | int

SAMPLES = [
    b"1 2:0.5 7:3",
    b"-1 4:1 9:-2.5e-3 11:0",
    b"0,2, 5 0:1 3:.25",
    b"+2.5 qid:a7 9:1 3:2. 5:1E+2 # id = 7 \xe9",
    b" 3:1 4:1",
    b"3 12 4",
    b"# 1:2",
    b"",
    b"1 18446744073709551615:1 9223372036854775808:0.12345678901234567890123456789012",
    b"0 1000:3e38 1000:3e38 2:1e-45",
]
SPLINTERS = [
    *(bytes([byte]) for byte in b'0019  \t::,,.#+-eEq;\r\n\f\0\x1a\xff\xc2"_'),
    *(
        b"qid:",
        b"nan",
        b"inf",
        b"1e39",
        b"\r\n",
        b"\xef\xbb\xbf",
        b"\xc2\xa0",
        b"\xc3\xa9",
        b" 2:1",
        b"0" * 9,
        b"9" * 9,
    ),
]
FLOAT32_MAX = float(np.finfo(np.float32).max)


def number(word: str) -> float:
    whole, point, rest = word.partition(".")
    decimals = len(rest) - len(rest.lstrip("0123456789"))
    kept = whole + point + rest[: min(decimals, 20)] + rest[decimals:]
    if set(word) - set("0123456789+-.eE") or len(kept) > 31:
        raise ValueError
    return float(kept)


def read_labels(words: list[str]) -> list[float]:
    parts = [part.strip(" ") for part in " ".join(words).split(",")] if words else []
    if len(parts) > 1 and not all(re.fullmatch(r"[+-]?[0-9]+(\.0*)?", part) for part in parts):
        raise ValueError
    labels = [number(part) for part in parts]
    if any(abs(label) > FLOAT32_MAX for label in labels):
        raise ValueError
    return labels


def read_pairs(words: list[str], options: decoding.DecodeOptions) -> dict[int, float]:
    most_digits, highest = (20, 2**64 - 1) if options.max_index is None else (18, options.max_index)
    pairs: dict[int, np.float32] = {}
    for word in words:
        digits, written = word.split(":")
        if not (digits.isascii() and digits.isdigit()) or len(digits) > most_digits or int(digits) > highest:
            raise ValueError
        index, value = int(digits), np.float32(number(written))
        if index in pairs and options.repeated_indices == "sum":
            value += pairs[index]
        if not np.isfinite(value) or (index in pairs and options.repeated_indices == "error"):
            raise ValueError
        pairs[index] = value
    return {index: float(value) for index, value in pairs.items() if abs(value) >= np.finfo(np.float32).tiny}


def words_of(text: bytes) -> list[str]:
    joined = re.sub(rb":[ \t]+", b":", text).decode()
    return [word for word in re.split("[ \t\f\v\u00a0\ufeff]", joined) if word]


def read_row(line: int, text: bytes, options: decoding.DecodeOptions) -> Row | None:
    text, _, comment = text.partition(b"#")
    words = words_of(text)
    if not words:
        return None
    label_words = list(itertools.takewhile(lambda word: ":" not in word, words))
    words, qid = words[len(label_words) :], ""
    if words and words[0].startswith("qid:"):
        _, qid = words.pop(0).split(":")
        if not qid or min(qid) < " ":
            raise ValueError
    labels = read_labels(label_words)
    distinct = list(dict.fromkeys(labels))
    if distinct != labels and not words:
        raise ValueError
    return line, distinct, qid.encode(), read_pairs(words, options), comment.strip()


def reference(contents: bytes, options: decoding.DecodeOptions) -> Reading:
    lines, rows, declared = contents.splitlines(), [], None
    for line, text in enumerate(lines, 1):
        try:
            words = words_of(text) if line == 1 and b"#" not in text else []
            if len(words) == 3 and all(word.isascii() and word.isdigit() for word in words) and len(words[0]) <= 18:
                declared = int(words[0])
            elif row := read_row(line, text, options):
                rows.append(row)
        except ValueError:
            return line
    return rows if declared is None or len(rows) <= declared < len(lines) else 1


def traced_decoder(options: decoding.DecodeOptions, piece_bytes: int) -> Callable[[bytes], Reading]:
    decoding.PIECE_BYTES = piece_bytes
    graph = tf.function(
        lambda contents: decoding.decode_text(contents, options, lambda rows: (rows, faults.no_fault())),
        autograph=False,
    ).get_concrete_function(tf.TensorSpec([], tf.string))

    def decode(contents: bytes) -> Reading:
        tensors, fault = graph(tf.constant(contents))
        if fault.cause.numpy():
            return int(fault.line)
        rows = Rows(*(tensor.numpy().tolist() for tensor in tensors))
        labels, pairs = iter(rows.labels), zip(rows.indices, rows.values, strict=True)
        found = []
        for line, count, qid, length, comment in zip(
            rows.lines, rows.label_counts, rows.qids, rows.row_lengths, rows.comments, strict=True
        ):
            own = list(itertools.islice(pairs, length))
            assert all(one[0] < other[0] for one, other in itertools.pairwise(own)), contents
            features = {index % 2**64: value for index, value in own}
            found.append((line, list(itertools.islice(labels, count)), qid, features, comment))
        return found

    return decode


def mutated_file(rng: random.Random) -> bytes:
    ending = rng.choice([b"\n", b"\r\n", b"\r"])
    text = bytearray(ending.join(rng.choices(SAMPLES, k=rng.randint(1, 4))) + rng.choice([b"", ending]))
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(text))
        text[at : at + rng.choice([0, 0, 1, 3])] = rng.choice([b"", rng.randbytes(1), *rng.choices(SPLINTERS, k=6)])
    return bytes(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    np.seterr(over="ignore")

    settings = [(1000, "error", 2**20), (None, "sum", 2**20), (1000, "last", 7), (None, "error", 23)]
    decoders = []
    for max_index, repeated_indices, piece_bytes in settings:
        options = decoding.DecodeOptions(max_index, repeated_indices)
        decoders.append((options, traced_decoder(options, piece_bytes)))
    rng, end = random.Random(arguments.seed), time.monotonic() + arguments.seconds
    counts = collections.Counter({"read": 0, "refused": 0, "disagreements": 0})
    while time.monotonic() < end and counts["disagreements"] < 20:
        faulthandler.dump_traceback_later(30, exit=True)
        contents, (options, decode) = mutated_file(rng), rng.choice(decoders)
        expected, found = reference(contents, options), decode(contents)
        if found == expected:
            counts["refused" if isinstance(found, int) else "read"] += 1
        else:
            counts["disagreements"] += 1
            print(f"{contents!r} with {options}\n  reference: {expected}\n  decoder:   {found}")
    print(dict(counts))
    sys.exit(counts["disagreements"] > 0)


if __name__ == "__main__":
    main()
