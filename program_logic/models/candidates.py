"""The head of `model=auto`: several candidate models side by side, and the weights that blend their logits.

Every candidate has its own share of the first layer, which is a linear model. The additive model adds to that a curve
for each numeric column, and a network adds two hidden layers on the dense columns. The networks differ in how they
encode a numeric column: as it is, as piecewise-linear ramps between its quantiles, or as sines of learnt frequencies
(Gorishniy et al., 2022, "On Embeddings for Numerical Features in Tabular Deep Learning").
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from program_logic.models import heads, scaling

_UNITS = 128
_MOST_RAMPS, _RAMPS_A_COLUMN = 768, 24
_MOST_WAVES, _WAVES_A_COLUMN = 512, 8


@attrs.frozen
class Candidate:
    """One kind of candidate.

    Attributes:
      gain: Multiplies its linear part, which divides the L2 penalty on that by `gain**2`. A network's is 1 where
        there are sparse columns, since that part alone reads them.
      encoding: How it reads the dense columns besides: None, "plain", "ramps" or "sines".
      is_network: Whether it has hidden layers. Without them, each encoded value has a weight of its own.
      dropout: The share of a network's hidden units that a training row goes without.
    """

    gain: float
    encoding: str | None = None
    is_network: bool = True
    dropout: float = 0.1


# In the order in which they are tried, where there is not room for all.
CANDIDATES = {
    "linear": Candidate(1.0),
    "ramp_network": Candidate(0.1, "ramps", dropout=0.15),
    "additive": Candidate(0.1, "ramps", is_network=False),
    "network": Candidate(0.1, "plain"),
    "sine_network": Candidate(0.1, "sines"),
    "linear_weak_l2": Candidate(3.0),
    "linear_strong_l2": Candidate(0.2),
}


def gains(names: Sequence[str], outputs: int, has_sparse: bool) -> np.ndarray:
    """float32[len(names) * outputs]: what multiplies each unit of the candidates' linear parts."""
    each = [1 if CANDIDATES[name].encoding and has_sparse else CANDIDATES[name].gain for name in names]
    return np.repeat(each, outputs).astype(np.float32)


def fit_ramps(columns: scaling.Distribution) -> np.ndarray:
    """float32[4, ramps]: each ramp's column, start, slope and mean, for scaled `columns`. A column's are adjacent."""
    numeric = np.flatnonzero(columns.is_numeric())
    count = int(np.clip(_MOST_RAMPS // max(len(numeric), 1), 2, _RAMPS_A_COLUMN))
    edges = np.zeros((len(numeric), count + 1))
    for row, values in zip(edges, map(np.unique, columns.values[numeric]), strict=True):
        # A value that many rows share, such as 0, counts once, which leaves the ramps to the other values.
        row[:] = values[np.linspace(0, len(values) - 1, count + 1).round().astype(int)]
    at, step = np.nonzero(np.diff(edges) > 1e-6)
    column, start, slope = numeric[at], edges[at, step], 1 / np.diff(edges)[at, step]
    heights = np.clip((columns.values[column] - start[:, None]) * slope[:, None], 0, 1)
    return np.array([column, start, slope, np.sum(heights * columns.shares[column], axis=1)], np.float32)


@attrs.frozen
class CandidatesHead:
    """Maps the first layer and the dense columns to logits [candidates, rows, outputs].

    Its frozen weights are the ramps from `fit_ramps`, the dense columns that are numeric, and the blend.

    Attributes:
      names: Keys of `CANDIDATES`.
      outputs: The logits of one row.
      dense: How many dense columns there are.
      numeric: How many of those have ramps.
      ramps: How many ramps there are.
      has_sparse: Whether there are sparse columns.
    """

    names: tuple[str, ...]
    outputs: int
    dense: int
    numeric: int
    ramps: int
    has_sparse: bool

    @property
    def units(self) -> int:
        return len(self.names) * self.outputs

    @property
    def gains(self) -> np.ndarray:
        return gains(self.names, self.outputs, self.has_sparse)

    def layout(self) -> list[tuple[int, str, tuple[int, ...]]]:
        """For each trainable weight: the candidate that it belongs to, its role, and its shape."""
        waves = (self.numeric * self._waves, 1)
        found: list[tuple[int, str, tuple[int, ...]]] = []
        for number, name in enumerate(self.names):
            encoding = CANDIDATES[name].encoding
            if encoding and not CANDIDATES[name].is_network:
                found.append((number, "ramps", (self.ramps, self.outputs)))
            elif encoding:
                inputs = self.dense + {"plain": 0, "ramps": self.ramps, "sines": waves[0]}[encoding]
                own: list[tuple[str, tuple[int, ...]]] = [("gate", (self.dense, 1))]
                for role, shape in ("hidden", (inputs, _UNITS)), ("hidden", (_UNITS, _UNITS)):
                    own += [(role, shape), ("bias", (_UNITS,))]
                own += [("output", (_UNITS, self.outputs))] + [("frequency", waves), ("phase", waves)] * (
                    encoding == "sines"
                )
                found += [(number, role, shape) for role, shape in own]
        return found

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        def draw(role: str, shape: tuple[int, ...]) -> np.ndarray:
            deviation = {"hidden": shape[0] ** -0.5, "frequency": 4.0, "phase": 10.0}.get(role, 0)
            return rng.normal(role == "gate", deviation, shape).astype(np.float32)

        frozen = np.zeros((4, self.ramps)), np.zeros(self.numeric), np.full(len(self.names), 1 / len(self.names))
        return [draw(role, shape) for _, role, shape in self.layout()], [part.astype(np.float32) for part in frozen]

    def __call__(
        self,
        hidden: tf.Tensor,
        dense: tf.Tensor | None,
        trainable: Sequence[tf.Tensor],
        frozen: Sequence[tf.Tensor],
        dropout: heads.Dropout | None,
    ) -> tf.Tensor:
        logits = tf.split(hidden * self.gains, len(self.names), axis=1)
        owners = [owner for owner, _, _ in self.layout()]
        if not owners:
            return tf.stack(logits)
        # With a row of these for each column, choosing columns copies whole blocks of memory.
        columns = tf.transpose(dense)
        softened = columns * tf.math.rsqrt(1 + tf.square(columns) / 9)
        ramps = _ramps(columns, frozen[0]) if self.ramps else None
        for number in sorted(set(owners)):
            own = [weight for weight, owner in zip(trainable, owners, strict=True) if owner == number]
            if CANDIDATES[self.names[number]].is_network:
                logits[number] += self._network(number, softened, ramps, own, frozen, dropout)
            else:
                logits[number] += tf.matmul(ramps, own[0], transpose_a=True)
        return tf.stack(logits)

    def _network(
        self, number: int, softened: tf.Tensor, ramps: tf.Tensor, own: list, frozen: Any, dropout: heads.Dropout | None
    ) -> tf.Tensor:
        """[rows, outputs]. A gate on each column lets a few steps of training silence all that comes from it."""
        candidate, (gate, first, first_bias, second, second_bias, last, *waves) = CANDIDATES[self.names[number]], own
        if candidate.encoding == "plain":
            hidden = tf.matmul(softened, first * gate, transpose_a=True)
        else:
            source, encoded = tf.cast(frozen[0][0], tf.int32), ramps
            if candidate.encoding == "sines":
                source = tf.gather(tf.cast(frozen[1], tf.int32), np.arange(self.numeric * self._waves) // self._waves)
                encoded = tf.sin(tf.gather(softened, source) * waves[0] + waves[1])
            gates = tf.concat([gate, tf.gather(gate, source) / 2], 0)
            hidden = tf.matmul(tf.concat([softened, encoded], 0), first * gates, transpose_a=True)
        for layer, (bias, kernel) in enumerate([(first_bias, second), (second_bias, last)]):
            hidden = tf.nn.bias_add(hidden, bias)
            hidden = tf.nn.relu(hidden) if candidate.encoding == "ramps" else hidden * tf.sigmoid(hidden)
            hidden = tf.matmul(dropout(hidden, candidate.dropout, 2 * number + layer) if dropout else hidden, kernel)
        return hidden

    @property
    def _waves(self) -> int:
        return int(np.clip(_MOST_WAVES // max(self.numeric, 1), 1, _WAVES_A_COLUMN))


def _ramps(columns: tf.Tensor, fitted: tf.Tensor) -> tf.Tensor:
    """[ramps, rows], each centred, from `columns` [dense, rows] and what `fit_ramps` gave."""
    source, start, slope, mean = tf.unstack(fitted[:, :, None])
    return tf.clip_by_value((tf.gather(columns, tf.cast(source[:, 0], tf.int32)) - start) * slope, 0, 1) - mean
