"""A test target that runs files with pytest, beside the fixtures, and the docs whose examples tests run."""

load("@rules_python//python:defs.bzl", "py_test")

def pytest_test(name, srcs, deps):
    if not srcs:
        fail(name + " has no files")
    py_test(
        name = name,
        size = "large",
        srcs = srcs + ["//tools/bazel:pytest_main.py"],
        main = "//tools/bazel:pytest_main.py",
        args = srcs,
        data = native.glob(
            ["*.md", "docs/*.md", "pyproject.toml", "tests/**"],
            exclude = ["**/test_*.py", "**/__pycache__/**"],
        ),
        deps = deps,
    )
