"""An audit by membership inference (Jagielski et al., 2020): a planted worst case, and a lower bound on epsilon.

The planted row or client has a huge value in each of many columns that nobody else uses. Each trial is a real round,
with or without it. The attack sees the round's weights, and guesses by their sum over those columns.
"""

import numpy as np
import pytest
import tensorflow_federated as tff
from scipy import optimize, stats

import program_logic as fl
from program_logic.computations.aggregation import averaging
from program_logic.privacy import run
from program_logic.privacy.accounting import Budget, Mechanism
from program_logic.privacy.attempts import Attempts

BUDGET, CLIP, TRIALS, CONFIDENCE = Budget(10, 1e-5), 0.5, 60, 0.999
OTHERS, PLANTED = "1 1:1\n0 2:1\n", "1 " + " ".join(f"{index}:100" for index in range(10, 20)) + "\n"


def lower_bound(without, with_it):
    """The epsilon of a Gaussian mechanism whose means are as few deviations apart as the trials allow."""
    deviation = np.sqrt((np.var(without, ddof=1) + np.var(with_it, ddof=1)) / 2)
    seen = abs(np.mean(with_it) - np.mean(without)) / deviation
    apart = seen - stats.norm.ppf(CONFIDENCE) * np.sqrt((2 + seen**2 / 4) / TRIALS)

    def excess(epsilon):
        tail = np.exp(epsilon + stats.norm.logcdf(-apart / 2 - epsilon / apart))
        return stats.norm.cdf(apart / 2 - epsilon / apart) - tail - BUDGET.delta

    return optimize.brentq(excess, 0, 1e6) if apart > 1e-3 else 0


@pytest.mark.parametrize("unit", ["client", "row"])
@pytest.mark.parametrize("flaw", [None, "half the noise", "no clip"])
def test_the_audit_passes_and_would_fail(in_process, private_loader, population_of, ledger_over, unit, flaw):
    stated = BUDGET.calibrate().noise_multiplier
    # The same noise beside a clip that nothing reaches is no clip.
    noise, clip = {None: (stated, CLIP), "half the noise": (stated / 2, CLIP), "no clip": (stated / 1e4, CLIP * 1e4)}[
        flaw
    ]
    plan = run.Plan(noise, 1.0, clip, False, sites=1, expected_rows=3.0 if unit == "row" else None)
    process = fl.build_fed_avg(
        fl.Model(fl.ModelSpec("binary", 1000, (0, 1)), private_loader.features),
        fl.ClientSettings(learning_rate=1.0),
        fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0)),
        loader=private_loader,
        averaging=averaging.Averaging(*plan.steps(2)),
        use_xla=False,
    )
    start = process.initialize()

    def trials(name, *texts):
        cohort = population_of(*texts, name=name, sites=1).arrange(range(len(texts)))
        for trial in range(TRIALS):
            attempts = Attempts(ledger_over([]), BUDGET, Mechanism(stated), 1, f"{name} {trial}")
            yield process.next(attempts.begin(start, 1, 0), cohort).state.weights.trainable[0][10:20].sum()

    neighbour = [OTHERS + PLANTED, ""] if unit == "row" else [OTHERS, PLANTED * 20]
    found = lower_bound(list(trials("without", OTHERS, "")), list(trials("with", *neighbour)))
    assert found > BUDGET.epsilon if flaw else BUDGET.epsilon / 3 < found < BUDGET.epsilon
