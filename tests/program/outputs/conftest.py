import logging

import pytest


@pytest.fixture
def warnings_logged(monkeypatch):
    """The program's warnings, whether or not its logger propagates."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("fedlight"), "handlers", [handler])
    return messages
