"""DP-FedAvg's step at the server: Gaussian noise on the sum of clipped updates, and a clip that adapts privately."""

import collections
import math
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import averaging, site_update

# Of an attempt's 1 / noise_multiplier**2, the part that the clients' votes on the clip get.
VOTE_SHARE = 0.05

_CLIP_RATE = 0.1  # The step in log(clip) when all clients vote alike.
_CLIP_RANGE = 1e4  # How far the clip may move from its start, either way.


class PrivateState(NamedTuple):
    """`attempts.Attempts.begin` fills in `noise` and `epsilon`, and the round hands back a state without the noise."""

    clip: Any  # float32
    noise: Any  # float64[1 + trainable weights] of standard normals, or [0]
    epsilon: Any  # float64


@attrs.frozen
class PrivateAveraging(averaging.Averaging):
    """(sum of clipped updates + noise) / expected_clients, with the noise added once, to every coordinate.

    An adaptive clip follows the median norm of the updates. A client moves the sum by at most `clip` and the votes
    by at most 1, and the two noises are such that together they are one Gaussian mechanism with `noise_multiplier`.
    """

    noise_multiplier: float = attrs.field(validator=attrs.validators.gt(0))
    expected_clients: float = attrs.field(validator=attrs.validators.gt(0))
    initial_clip: float = attrs.field(validator=attrs.validators.gt(0))
    adaptive: bool = True

    private = True

    @property
    def update_noise_multiplier(self) -> float:
        """The standard deviation of the noise on the sum of updates, over the clip."""
        return self.noise_multiplier / math.sqrt(1 - VOTE_SHARE * self.adaptive)

    def initializer(self, update_type: tff.Type) -> tff.Computation:
        @tff.tensorflow.computation
        def initial_state() -> PrivateState:
            return PrivateState(tf.constant(self.initial_clip, tf.float32), _no_noise(), tf.constant(0, tf.float64))

        return tff.federated_computation(lambda: tff.federated_eval(initial_state, tff.SERVER))

    def clip(self, state: tff.Value) -> tff.Value:
        return state.clip

    def finish(self, state: PrivateState, total: site_update.SiteSums) -> averaging.Average:
        # The split fails on a state that was given no noise, so such a round releases nothing.
        vote_noise, *noises = tf.split(state.noise, [1, *(part.shape.num_elements() for part in total.update)])
        deviation = self.update_noise_multiplier * tf.cast(state.clip, tf.float64)
        # Rounding a float64 sum to float32 drops the low bits, in which floating-point noise has telltale gaps.
        update = tuple(
            tf.cast(tf.cast(part, tf.float64) + deviation * tf.reshape(noise, part.shape), tf.float32)
            for part, noise in zip(total.update, noises, strict=True)
        )
        clip = self._next_clip(state.clip, total.tallies, tf.reshape(vote_noise, [])) if self.adaptive else state.clip
        measurements = collections.OrderedDict(
            epsilon=state.epsilon, clip=state.clip, noise_std=deviation / self.expected_clients
        )
        return averaging.Average(
            PrivateState(clip, _no_noise(), state.epsilon), update, self.expected_clients, measurements
        )

    def _next_clip(self, clip: tf.Tensor, tallies: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        deviation = self.noise_multiplier / math.sqrt(VOTE_SHARE)
        votes = tf.gather(tallies, site_update.CLIP_VOTES) + deviation * noise
        # Where noise drowns the votes, smaller steps keep the clip from wandering.
        rate = _CLIP_RATE / math.hypot(self.expected_clients, deviation)
        moved = clip * tf.cast(tf.exp(-rate * votes), tf.float32)
        return tf.clip_by_value(moved, self.initial_clip / _CLIP_RANGE, self.initial_clip * _CLIP_RANGE)


def _no_noise() -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(np.zeros(0), [None])
