"""YAML as people mean it: `1e-3` is a number, `no` is text, and a repeated key is an error."""

import re
from typing import Any

import yaml

from itgen.errors import InputError

MAX_DEPTH = 16
MAX_VALUES = 200_000
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9](?:_?[0-9])*)",
    "float": r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+"
    r"|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
}
_RESOLVERS = {
    None: [
        (f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{text})\Z")) for tag, text in _SCALARS.items()
    ]
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _RESOLVERS

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value!r} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def compose_document(self) -> yaml.Node | None:
        # Aliases are counted as they expand, before anything is built from them.
        root = super().compose_document()
        pending, count = [(root, 0)], 0
        while pending:
            node, depth = pending.pop()
            if depth > MAX_DEPTH or (count := count + 1) > MAX_VALUES:
                raise RecursionError
            if isinstance(node, yaml.MappingNode):
                pending += [(part, depth + 1) for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in node.value]
        return root


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _RESOLVERS

    def ignore_aliases(self, data: Any) -> bool:
        return True


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise InputError(
            f"{source} is nested deeper than {MAX_DEPTH} levels, or holds more than "
            f"{MAX_VALUES:,} values"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: this is not valid YAML: {error.problem}; correct it there"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{source} is not valid YAML: {cause}; write it as plain text") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
