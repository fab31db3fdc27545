"""The steps of DP-FedAvg (McMahan et al., 2018), with the adaptive clip of Andrew et al. (2021)."""

import math
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations.aggregation import averaging
from program_logic.computations.at_site.site_update import CLIP_VOTES, WEIGHT, SiteSums

# Of an attempt's 1 / noise_multiplier**2, the part that the clients' votes on the clip get.
VOTE_SHARE = 0.05

_CLIP_RATE = 0.1  # The step in log(clip) when all clients vote alike.
_CLIP_RANGE = 1e4  # How far the clip may move from its start, either way.


@attrs.frozen
class Clipping(averaging.Step):
    """Weighs all clients alike, and bounds the L2 norm of each one's update. An adaptive clip follows their median."""

    initial_clip: float = attrs.field(validator=attrs.validators.gt(0))
    adaptive: bool = True

    def initial_state(self, update_type: tff.Type) -> dict[str, tff.Value]:
        return {"clip": tff.federated_value(np.float32(self.initial_clip), tff.SERVER)}

    def decode(self, state: Any, total: SiteSums, measurements: dict[str, Any]) -> tuple[Any, SiteSums]:
        measurements["clip"] = state.clip
        if not self.adaptive:
            return state, total
        vote = tf.math.divide_no_nan(total.tallies[CLIP_VOTES], total.tallies[WEIGHT])
        moved = state.clip * tf.cast(tf.exp(-_CLIP_RATE * vote), tf.float32)
        low, high = self.initial_clip / _CLIP_RANGE, self.initial_clip * _CLIP_RANGE
        return state._replace(clip=tf.clip_by_value(moved, low, high)), total


@attrs.frozen
class GaussianNoise(averaging.Step):
    """Adds noise once to every coordinate of the sum, and divides by `expected_clients`. It follows `Clipping`.

    A client moves the sum by at most the clip and the votes by at most 1, and the two noises are such that together
    they are one Gaussian mechanism with `noise_multiplier`. Without `with_votes`, the sum gets the whole budget.

    `attempts.Attempts.begin` fills in the state's `noise`, float64[1 + trainable weights] of standard normals, and
    its `epsilon`. The round hands back a state without the noise.
    """

    noise_multiplier: float = attrs.field(validator=attrs.validators.gt(0))
    expected_clients: float = attrs.field(validator=attrs.validators.gt(0))
    with_votes: bool = True

    adds_noise = True

    def initial_state(self, update_type: tff.Type) -> dict[str, tff.Value]:
        noise = tff.federated_eval(tff.tensorflow.computation(_no_noise), tff.SERVER)
        return {"noise": noise, "epsilon": tff.federated_value(np.float64(0), tff.SERVER)}

    def decode(self, state: Any, total: SiteSums, measurements: dict[str, Any]) -> tuple[Any, SiteSums]:
        # The split fails on a state that was given no noise, so such a round releases nothing.
        vote_noise, *noises = tf.split(state.noise, [1, *(part.shape.num_elements() for part in total.update)])
        multiplier = self.noise_multiplier / math.sqrt(1 - VOTE_SHARE * self.with_votes)
        deviation = multiplier * tf.cast(state.clip, tf.float64)
        # Rounding a float64 sum to float32 drops the low bits, in which floating-point noise has telltale gaps.
        update = tuple(
            tf.cast(tf.cast(part, tf.float64) + deviation * tf.reshape(noise, part.shape), tf.float32)
            for part, noise in zip(total.update, noises, strict=True)
        )
        vote_deviation = self.noise_multiplier / math.sqrt(VOTE_SHARE)
        votes = total.tallies[CLIP_VOTES] + vote_deviation * vote_noise[0]
        # Where noise drowns the votes, shrinking them keeps the clip from wandering.
        votes *= self.with_votes * self.expected_clients / math.hypot(self.expected_clients, vote_deviation)
        # The other tallies have no noise, and so go no further.
        tallies = tf.scatter_nd([[CLIP_VOTES], [WEIGHT]], [votes, self.expected_clients], total.tallies.shape)
        measurements.update(epsilon=state.epsilon, clip=state.clip, noise_std=deviation / self.expected_clients)
        return state._replace(noise=_no_noise()), SiteSums(update, tallies)


def private_averaging(
    noise_multiplier: float, expected_clients: float, initial_clip: float, adaptive: bool = True
) -> averaging.Averaging:
    """`Clipping`, then `GaussianNoise`."""
    noise = GaussianNoise(noise_multiplier, expected_clients, adaptive)
    return averaging.Averaging(Clipping(initial_clip, adaptive), noise)


def _no_noise() -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(np.zeros(0), [None])
