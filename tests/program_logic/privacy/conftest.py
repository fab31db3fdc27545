import pytest

from program_logic import ClientLoader, Features
from program_logic.privacy.ledger import Ledger


@pytest.fixture(scope="session")
def private_loader():
    return ClientLoader(Features(num_features=999, ignore_high_indices=True))


@pytest.fixture(scope="session")
def ledger_over():
    """A ledger with a fixed secret, which keeps its records in the given list."""
    return lambda records, secret=bytes(32): Ledger(secret, list(records), records.append)
