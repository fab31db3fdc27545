import pytest
import tensorflow_federated as tff

import program_logic as fl
from program_logic.computations.aggregation import averaging, rounding_steps
from program_logic.review.traffic import traffic_of


@pytest.mark.parametrize(("steps", "size"), [((), 4), ((rounding_steps.Bfloat16(),), 2)])
def test_a_round_moves_the_model_out_and_an_update_back(plain_loader, steps, size):
    process = fl.build_fed_avg(
        fl.Model(fl.ModelSpec("multiclass", 1000, range(10))),
        fl.ClientSettings(0.1),
        fl.ServerSettings(tff.learning.optimizers.build_adam(0.1)),
        loader=plain_loader,
        averaging=averaging.Averaging(*steps),
    )
    assert traffic_of(process.next) == pytest.approx((4 * 10_010, size * 10_010), abs=100)
