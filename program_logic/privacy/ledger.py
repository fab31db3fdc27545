"""A run's secret, and the record of every question that it has put to the training clients.

A question is all that a mechanism's result depends on: the data, the weights, the round. Its cohort and noise
are a function of the secret and the question. So the same question gets the same answer and is charged once,
and any other gets independent randomness and is charged anew.
"""

import collections
import hmac
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import randomgen

from program_logic.privacy import accounting

SECRET_BYTES = 32

Record = dict[str, Any]  # JSON: a charge, with `question` and a mechanism's fields, or {question, answer}.


class Ledger:
    """Charges questions before they are asked, and remembers their answers."""

    def __init__(self, secret: bytes, records: Iterable[Record], append: Callable[[Record], None]) -> None:
        """`records` are what `append` was given before. It must make a charge durable before it returns."""
        if len(secret) != SECRET_BYTES:
            raise ValueError(f"A secret has {SECRET_BYTES} bytes.")
        self._secret, self._append = secret, append
        self._events: collections.Counter[Any] = collections.Counter()
        self._before: dict[str, collections.Counter[Any]] = {}
        self._answers: dict[str, str] = {}
        for record in records:
            self._note(record)

    def name(self, *parts: object) -> str:
        """A name for a question or an answer, which without the secret tells nothing of `parts`."""
        return self._derive("name", *parts)[:16].hex()

    def randomness(self, question: str, purpose: str) -> np.random.Generator:
        """AES in counter mode, under a 128-bit key that only this question and purpose have."""
        key = int.from_bytes(self._derive("key", question, purpose)[:16])
        return np.random.Generator(randomgen.AESCounter(key=key))

    def events(self, before: str | None = None) -> collections.Counter[Any]:
        """All that has been charged, or what had been when the question `before` was first asked."""
        return collections.Counter(self._before.get(before or "", self._events))

    def charge(self, question: str, mechanism: accounting.Mechanism | accounting.Thresholded) -> None:
        if question not in self._before:
            self._write({"question": question, **mechanism._asdict()})

    def settle(self, question: str, answer: str) -> bool:
        """Whether `answer` may be released: it is the first to this question, or the same as the first."""
        if question not in self._answers:
            self._write({"question": question, "answer": answer})
        return self._answers[question] == answer

    def _derive(self, *parts: object) -> bytes:
        return hmac.digest(self._secret, repr([str(part) for part in parts]).encode(), "sha256")

    def _write(self, record: Record) -> None:
        self._append(record)
        self._note(record)

    def _note(self, record: Record) -> None:
        if "answer" in record:
            self._answers[record["question"]] = record["answer"]
        else:
            self._before[record["question"]] = self._events.copy()
            kind = accounting.Thresholded if "delta" in record else accounting.Mechanism
            self._events[kind(*(record[name] for name in kind._fields))] += 1
