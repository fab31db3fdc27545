load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

# Third-party packages come from .venv, by way of tools/bazel/python.

# The library. Nothing here depends on a target of program/.

BASE = [
    "program_logic/__init__.py",
    "program_logic/errors.py",
    "program_logic/job.py",
    "program_logic/options.py",
]

TRAINING = glob(["program_logic/training*.py"])

py_library(
    name = "base",
    srcs = BASE,
    data = ["program_logic/__init__.pyi"],
)

py_library(
    name = "data",
    srcs = glob(["program_logic/data/**/*.py"]),
    deps = [":base"],
)

py_library(
    name = "models",
    srcs = glob(["program_logic/models/**/*.py"]),
    deps = [":data"],
)

py_library(
    name = "training",
    srcs = TRAINING,
    deps = [":base"],
)

py_library(
    name = "computations",
    srcs = glob(["program_logic/computations/**/*.py"]),
    deps = [
        ":models",
        ":training",
    ],
)

py_library(
    name = "processes",
    srcs = glob(
        [
            "program_logic/*.py",
            "program_logic/automl/*.py",
            "program_logic/privacy/**/*.py",
            "program_logic/review/*.py",
        ],
        exclude = BASE + TRAINING,
    ),
    deps = [":computations"],
)

# What a user runs.

CLI = [
    "program/deferred_imports.py",
    "program/__init__.py",
    "program/cli.py",
    "program/flags.py",
    "program/settings.py",
    "program/support.py",
]

COMMANDS = {
    "audit": [":runtimes"],
    "certificates": [":runtimes"],
    "evaluate": [":wiring"],
    "export": [":outputs"],
    "main": [":wiring"],
    "partition": [":outputs"],
    "plan": [":wiring"],
    "predict": [":outputs"],
    "stats": [":wiring"],
    "worker": [":runtimes"],
}

py_library(
    name = "cli",
    srcs = CLI,
    deps = [":base"],
)

py_library(
    name = "outputs",
    srcs = glob(["program/outputs/**/*.py"]),
    data = glob([
        "program/outputs/**/*.css",
        "program/outputs/**/*.jinja",
    ]),
    deps = [
        ":cli",
        ":processes",
    ],
)

py_library(
    name = "runtimes",
    srcs = glob([
        "program/runtimes/**/*.py",
        "program/site/**/*.py",
    ]),
    deps = [
        ":cli",
        ":outputs",
        ":processes",
    ],
)

py_library(
    name = "wiring",
    srcs = glob(
        ["program/*.py"],
        exclude = CLI + ["program/%s.py" % name for name in COMMANDS.keys() + ["__main__"]],
    ),
    deps = [
        ":outputs",
        ":processes",
        ":runtimes",
    ],
)

[
    py_binary(
        name = name,
        srcs = ["program/%s.py" % name],
        deps = deps,
    )
    for name, deps in COMMANDS.items()
]

py_binary(
    name = "fedlight",
    srcs = ["program/__main__.py"],
    main = "program/__main__.py",
    deps = [":" + name for name in COMMANDS],
)

# Tests: a target for each folder.

py_library(
    name = "scripts",
    testonly = True,
    srcs = glob([
        "examples/**/*.py",
        "tools/*.py",
    ]),
    data = glob([
        "deploy/*",
        "examples/**/*.yaml",
    ]),
    deps = [":fedlight"],
)

TESTS = {
    "tests/program/outputs": [":scripts"],
    "tests/program/runtimes": [":fedlight"],
    "tests/program/site": [":scripts"],
    "tests/program_logic/computations": [
        ":processes",
        ":runtimes",
    ],
    "tests/program_logic/data": [":data"],
    "tests/program_logic/models": [":models"],
    "tests/program_logic/privacy": [
        ":processes",
        ":runtimes",
    ],
}

[
    pytest_test(
        name = folder.split("/")[-1] + "_test",
        srcs = glob([folder + "/**/test_*.py"]),
        deps = deps,
    )
    for folder, deps in TESTS.items()
]

# All the others, which run the commands, the examples and what the docs show.
pytest_test(
    name = "commands_test",
    srcs = glob(
        ["tests/**/test_*.py"],
        exclude = [folder + "/**" for folder in TESTS],
    ),
    deps = [":scripts"],
)
