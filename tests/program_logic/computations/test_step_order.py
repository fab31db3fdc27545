import pytest

from program_logic.computations.aggregation import averaging, private_steps, rounding_steps


@pytest.mark.parametrize(
    "step", [private_steps.GaussianNoise(1.0, 9), rounding_steps.SecureSum(1.0), rounding_steps.Bfloat16()]
)
def test_a_new_step_cannot_get_behind_the_noise_or_replace_a_sum(step):
    assert averaging.Averaging(averaging.Step(), step).steps[-1] is step
    with pytest.raises(ValueError, match="must come last"):
        averaging.Averaging(step, averaging.Step())
