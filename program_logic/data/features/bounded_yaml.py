"""Reads a YAML file whose size and nesting, aliases expanded, are within limits."""

import re
from typing import Any

import yaml

from program_logic import errors

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_NODES = 200_000
_MAX_UNQUOTED = 10_000  # PyYAML takes quadratic time to read a base-60 number such as 1:1:1:...

# What pasting leaves in a line, and PyYAML's message does not name.
_HINTS = {
    rb"^ *\t": "indent YAML with spaces, not tabs",
    rb"^[^:]*:?\xc2\xa0": "the line has a no-break space; retype its spaces",
    rb"^```": "remove the ``` lines around the YAML",
}


class _Loader(yaml.CSafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # This copies merged keys into the node itself, where they may repeat. So a node is checked on its first visit.
        if not hasattr(node, "own_keys"):
            seen = vars(node)["own_keys"] = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        raise _fault(key, f"the key {key.value!r} is repeated")
                    seen.add(key.value)
        super().flatten_mapping(node)


# YAML 1.1 takes 1e-3 for text, and 2024-01-31 for a date, which no setting is.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "+-.0123456789")
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def load(path: str) -> Any:
    """The document in `path`, as plain lists, dicts and scalars."""
    try:
        with open(path, "rb") as stream:
            text = stream.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise errors.UserError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB for a YAML file")
        _check_expansion(text)
        return yaml.load(text, _Loader)
    except OSError as error:
        raise errors.UserError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise errors.UserError(f"{path}:{_explain(error, text)}") from None
    except yaml.reader.ReaderError:
        raise errors.UserError(f"{path}: not plain UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError) as error:  # From a tagged or outsized scalar, such as `!!int x`.
        raise errors.UserError(f"{path}: a value cannot be read: {str(error)[:200]}") from None


def _explain(error: yaml.MarkedYAMLError, text: bytes) -> str:
    """`LINE: cause`. The parser often stops one line after the mistake."""
    last = error.problem_mark.line + 1 if error.problem_mark else 1
    first = max(last - 1, 1)
    for number, line in enumerate(text.splitlines()[first - 1 : last], first):
        for pattern, hint in _HINTS.items():
            if re.match(pattern, line):
                return f"{number}: {hint}"
    return f"{last}: {' '.join(filter(None, [error.context, error.problem]))}"


def _check_expansion(text: bytes) -> None:
    """Measures the document from the parser's events, before anything is built."""
    anchors: dict[str | None, tuple[int, int, int]] = {}  # The nodes, characters and height under each anchor.
    parents: list[tuple[str | None, int, int]] = []  # Each open collection's anchor, and the totals at its start.
    heights = [0]
    nodes = characters = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            parents.append((event.anchor, nodes, characters))
            heights.append(0)
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = parents.pop()
            height = heights.pop() + 1
            anchors[anchor] = (nodes - nodes_before, characters - characters_before, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > _MAX_UNQUOTED and (event.tag or not event.style):
                raise _fault(event, f"a value without quotes is longer than the limit of {_MAX_UNQUOTED:,} characters")
            anchors[event.anchor] = (1, len(event.value), 0)
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _fault(event, f"the alias *{event.anchor} has no complete anchor before it")
            more_nodes, more_characters, height = anchors[event.anchor]
            nodes, characters = nodes + more_nodes, characters + more_characters
            heights[-1] = max(heights[-1], height)
        if len(parents) + heights[-1] > MAX_DEPTH:
            raise _fault(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if nodes > MAX_NODES or characters > MAX_BYTES:
            limit = f"{MAX_NODES:,} values or {MAX_BYTES >> 20} MiB"
            raise _fault(event, f"larger than the limit of {limit}, with aliases expanded")


def _fault(where: Any, cause: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=where.start_mark)
