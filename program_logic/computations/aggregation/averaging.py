"""How the sites' sums become one update at the server: a sum, with steps stacked around it.

a site's sums -> encode, first step to last -> federated sum -> decode, last step to first -> mean update
"""

import collections
import functools
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations.at_site.site_update import WEIGHT


class Step:
    """One step of an `Averaging`. As it stands it does nothing: a subclass overrides what it changes.

    The steps share one state, a named tuple that has the entries of each one's `initial_state`.
    """

    rounds_sums: ClassVar[bool] = False  # Whether `encode` loses digits.
    adds_noise: ClassVar[bool] = False

    def initial_state(self, update_type: tff.Type) -> dict[str, tff.Value]:
        """Federated: this step's entries of the state, each at the server. One named `clip` bounds each client."""
        return {}

    def encode(self, sums: Any) -> Any:
        """TensorFlow, at each site: from `site_update.SiteSums`, or what the step before made of them."""
        return sums

    def add_up(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        """Federated, and asked of the last step alone: the state, and the sum of the sites' encoded `sums`."""
        return state, tff.federated_sum(sums)

    def decode(self, state: Any, total: Any, measurements: dict[str, Any]) -> tuple[Any, Any]:
        """TensorFlow, at the server: the next state, and `total` in the form that `encode` was given.

        It may add metrics to `measurements`.
        """
        return state, total


class Average(NamedTuple):
    """The round's update is `update / denominator`. `tallies` is the sum of `SiteSums.tallies`."""

    state: Any
    update: tuple[tf.Tensor, ...]
    denominator: tf.Tensor
    tallies: tf.Tensor
    measurements: collections.OrderedDict


class Averaging:
    """The mean of the clients' updates, through `steps`. With none, it is weighted by their rows.

    Attributes:
      private: Whether a step adds noise. The round's metrics are then only what the steps measure, and a bad client
        counts as an empty one.
      one_client_a_site: Whether it needs each client's update on its own.

    Raises:
      ValueError: If the order of the steps would undo what one of them is for.
    """

    one_client_a_site = False

    def __init__(self, *steps: Step) -> None:
        self.steps = steps or (Step(),)
        self.private = any(step.adds_noise for step in steps)
        if self.private and any(step.rounds_sums for step in steps):
            raise ValueError("One client can move a rounded sum by more than the clip, so noise needs exact sums.")
        for step in self.steps[:-1]:
            if step.adds_noise:
                raise ValueError(f"{type(step).__name__} must come last: a later step would see the exact sums.")
            if type(step).add_up is not Step.add_up and type(self.steps[-1]).add_up is Step.add_up:
                raise ValueError(f"{type(step).__name__} must come last, since only the last step adds the sums up.")

    def initializer(self, update_type: tff.Type) -> tff.Computation:
        """( -> state@SERVER). `update_type` is the type of `SiteSums.update`."""

        @tff.federated_computation
        def initialize() -> tff.Value:
            entries = {name: value for step in self.steps for name, value in step.initial_state(update_type).items()}
            state = _state_class(tuple(entries))(**entries)
            return tff.federated_zip(state) if entries else tff.federated_value((), tff.SERVER)

        return initialize

    def encode(self, sums: Any) -> Any:
        """TensorFlow: what a site sends for its `SiteSums`."""
        for step in self.steps:
            sums = step.encode(sums)
        return sums

    def finish(self, state: Any, total: Any) -> Average:
        """TensorFlow, at the server, from what the last step's `add_up` returned."""
        measurements: collections.OrderedDict = collections.OrderedDict()
        for step in reversed(self.steps):
            state, total = step.decode(state, total, measurements)
        weight = tf.cast(total.tallies[WEIGHT], tf.float32)
        return Average(state, total.update, tf.where(weight > 0, weight, 1), total.tallies, measurements)


@functools.cache
def _state_class(names: tuple[str, ...]) -> Any:
    """A named tuple class whose instances can be pickled, though no module has it by name."""
    fields: Any = collections.namedtuple("AveragingState", names)  # type: ignore[misc]
    return type("AveragingState", (fields,), {"__reduce__": lambda state: (_state, (names, tuple(state)))})


def _state(names: tuple[str, ...], values: tuple) -> Any:
    return _state_class(names)(*values)
