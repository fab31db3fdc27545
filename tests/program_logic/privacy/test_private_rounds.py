import asyncio
import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from program_logic import ClientSettings, Model, ModelSpec, ServerSettings, UserError, build_fed_avg, training
from program_logic.computations.aggregation.private_steps import VOTE_SHARE, private_averaging
from program_logic.computations.at_site.site_update import SiteSums
from program_logic.privacy.accounting import Budget, Mechanism
from program_logic.privacy.attempts import Attempts
from program_logic.privacy.sampling import PoissonDataSource
from program_logic.training_rounds import RoundRunner

MECHANISM, EXPECTED, CLIP = Mechanism(3.0, 0.5), 4, 0.01
TEXTS = [f"{client % 2} {client + 1}:1\n" for client in range(8)]


@pytest.fixture(scope="module")
def process(private_loader):
    """Plain SGD at rate 1 from zero, so that the weights after a round are its noised mean update."""
    return build_fed_avg(
        Model(ModelSpec("binary", 1000, (0, 1)), private_loader.features),
        ClientSettings(learning_rate=1.0, l2=0.01),
        ServerSettings(tff.learning.optimizers.build_sgdm(1.0)),
        loader=private_loader,
        averaging=private_averaging(MECHANISM.noise_multiplier, EXPECTED, CLIP),
    )


def flat(state):
    return np.concatenate([np.ravel(weight) for weight in state.weights.trainable])


def one_round(process, source, noise, state=None):
    state = state or process.initialize()
    state = state._replace(averaging=state.averaging._replace(noise=noise))
    return process.next(state, source.arrange(range(len(source.clients))))


@pytest.fixture
def train(in_process, process, population_of, ledger_over):
    """Trains from round 1 with the ledger's `records`. Gives each round's weights and metrics."""

    def run(records, rounds=4, texts=TEXTS, context="", discard=lambda _: False, epsilon=10, secret=bytes(32)):
        attempts = Attempts(ledger_over(records, secret), Budget(epsilon, 1e-5), MECHANISM, rounds, context)
        cohorts = PoissonDataSource(population_of(*texts), 0.5, attempts.cohort_randomness).iterator()
        runner = RoundRunner(process, EXPECTED, attempts.guard(discard), 3, attempts.begin)
        state, history = process.initialize(), []
        for number in range(1, rounds + 1):
            state, metrics = asyncio.run(runner.run(state, cohorts, number))
            history.append((flat(state).tolist(), {**metrics, "seconds": 0}))
        return history

    return run


def charges(records):
    return sum("noise_multiplier" in record for record in records)


@pytest.mark.parametrize("sites", [1, 3, None])
def test_noise_has_the_stated_scale_in_every_layout(in_process, process, population_of, ledger_over, sites):
    source, noises = population_of(*TEXTS, sites=sites), []
    exact = flat(one_round(process, source, np.zeros(1002)).state)
    attempts = Attempts(ledger_over([]), Budget(10, 1e-5), MECHANISM, 1, "")
    for attempt in range(10):
        output = process.next(attempts.begin(process.initialize(), 1, attempt), source.arrange(range(8)))
        noises.append(flat(output.state) - exact)
    stated = output.metrics["aggregator"]["noise_std"]
    assert stated == pytest.approx(3 * CLIP / EXPECTED / np.sqrt(1 - VOTE_SHARE))
    assert np.std(noises) == pytest.approx(stated, rel=0.025)
    assert np.all(noises)
    assert abs(np.corrcoef(noises[0], noises[1])[0, 1]) < 0.15


@pytest.mark.parametrize("intruder", ["1 1:1e6 900:-1e6\n" * 500, "1 1:3e38 2:3e38\n0 1:3e38\n" * 50, "bad", "5 1:1\n"])
def test_one_client_moves_the_sum_by_at_most_the_clip(in_process, process, population_of, intruder):
    start = one_round(process, population_of(*TEXTS), np.random.default_rng(0).normal(size=1002)).state
    without, with_it = (
        flat(one_round(process, population_of(*texts, sites=1), np.zeros(1002), start).state)
        for texts in (TEXTS, [*TEXTS, intruder])
    )
    assert np.linalg.norm(with_it - without) * EXPECTED <= start.averaging.clip * (1 + 1e-4)


def test_clients_of_a_site_are_clipped_one_by_one_and_weighted_equally(in_process, process, population_of):
    source = population_of("1 1:1e4\n", "1 2:1e6\n" * 30, sites=1)
    assert flat(one_round(process, source, np.zeros(1002)).state)[1:3] * EXPECTED == pytest.approx([CLIP] * 2, rel=1e-4)


def test_the_clip_follows_the_votes_and_their_noise(in_process, process, population_of):
    def step(texts, noise=0.0):
        output = one_round(process, population_of(*texts, name=str(len(texts))), np.r_[noise, np.zeros(1001)])
        return np.log(output.state.averaging.clip / CLIP)

    one_vote = step(TEXTS[:1])
    assert one_vote > 0
    assert step([*TEXTS, "", "bad"]) == pytest.approx(8 * one_vote, rel=1e-3)
    assert step(TEXTS[:1], noise=1) == pytest.approx(one_vote * (1 - 3 / np.sqrt(VOTE_SHARE)), rel=1e-3)


def test_a_fixed_clip_stays_and_leaves_the_whole_budget_to_the_update():
    state = collections.namedtuple("State", "clip noise epsilon")(tf.constant(0.5), tf.ones([3], tf.float64), 0.0)
    total = SiteSums((tf.constant([1.0, 2.0]),), tf.ones([7], tf.float64))
    average = private_averaging(3.0, EXPECTED, 0.5, adaptive=False).finish(state, total)
    assert (average.state.clip, average.update[0].numpy().tolist()) == (0.5, [2.5, 3.5])


def test_a_round_without_noise_fails(in_process, process, population_of):
    with pytest.raises(Exception, match=r"(?i)split"):
        one_round(process, population_of(*TEXTS), np.zeros(0))


def test_cohorts_are_poisson(population_of):
    rng = np.random.default_rng(0)
    cohorts = PoissonDataSource(population_of(*TEXTS), 0.25, lambda: rng).iterator()
    paths = [client.path.encode() for client in population_of(*TEXTS).clients]
    held = np.array([np.isin(paths, np.concatenate(cohorts.select(2)).astype(bytes)) for _ in range(4000)])
    assert held.mean(axis=0) == pytest.approx(0.25, abs=0.03)
    assert np.corrcoef(held.T) == pytest.approx(np.eye(8), abs=0.06)
    assert np.mean(~held.any(axis=1)) == pytest.approx(0.75**8, abs=0.02)


def test_an_empty_cohort_is_a_round_like_any_other(in_process, process, population_of):
    state = process.initialize()
    state = state._replace(averaging=state.averaging._replace(noise=np.ones(1002)))
    output = process.next(state, population_of(*TEXTS).arrange([]))
    assert flat(output.state) == pytest.approx(output.metrics["aggregator"]["noise_std"])


def test_a_replay_is_identical_and_free(train):
    records = []
    assert train(records, rounds=2) == train(records, rounds=4)[:2]
    assert train(records) == train([]) != train([], secret=bytes(range(32)))
    assert charges(records) == 4


def test_discarded_attempts_count_and_a_changed_decision_gets_fresh_noise(train):
    records, verdicts = [], iter([False, True, False, False, False])
    kept, retried = train(records), train(records, discard=lambda _: next(verdicts))
    assert [metrics["retries"] for _, metrics in retried] == [0, 1, 0, 0]
    assert charges(records) == 7
    assert retried[-1][1]["epsilon"] == Budget(10, 1e-5).spent({MECHANISM: 7})
    last_steps = [np.subtract(history[-1][0], history[-2][0]) for history in (kept, retried)]
    assert abs(np.corrcoef(*last_steps)[0, 1]) < 0.15


def test_data_that_changes_unannounced_never_shows_under_old_noise(train):
    records, seen = [], []
    first = train(records, rounds=1)
    changed = train(records, 1, [text.replace(":1", ":-1") for text in TEXTS], discard=seen.append)
    assert (len(seen), changed[0][1]["retries"], charges(records)) == (1, 1, 2)
    assert abs(np.corrcoef(first[0][0], changed[0][0])[0, 1]) < 0.15


def test_training_stops_at_the_last_attempt_that_fits(train):
    records, budget = [], Budget(2, 1e-5)
    with pytest.raises(training.StopTraining, match="budget is spent"):
        train(records, rounds=100, epsilon=2)
    count = charges(records)
    assert budget.spent({MECHANISM: count}) <= 2 < budget.spent({MECHANISM: count + 1})


def test_the_epsilon_metric_is_never_too_low_and_ends_exact(in_process, process, ledger_over):
    budget, state = Budget(10, 1e-5), process.initialize()
    attempts = Attempts(ledger_over([]), budget, MECHANISM, 69, "")
    shown = [attempts.begin(state, number, 0).averaging.epsilon for number in range(1, 70)]
    ratios = np.divide(shown, [budget.spent({MECHANISM: count}) for count in range(1, 70)])
    assert (ratios.min(), ratios[-1]) == (1, 1)
    assert ratios.max() < 1.04


def test_a_ledger_older_than_the_state_is_refused(in_process, process, ledger_over):
    with pytest.raises(UserError, match="older"):
        Attempts(ledger_over([]), Budget(10, 1e-5), MECHANISM, 9, "").begin(process.initialize(), 5, 0)
