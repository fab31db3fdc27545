"""How good a model is: its scores, their baselines and intervals, all from sums over rows."""
