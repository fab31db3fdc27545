"""The federated computations: statistics, FedAvg and evaluation."""
