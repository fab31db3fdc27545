"""The entry point of every Bazel test: without one, a test file would pass having run nothing."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main([*sys.argv[1:], "-p", "no:cacheprovider"]))
