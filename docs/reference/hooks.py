"""What MkDocs needs beyond its settings: GitHub's anchors, and the tables of config keys."""

import re
from typing import Any

from pymdownx.slugs import slugify

from itgen.config.loading import KEYS

_MARKER = re.compile(r"^<!-- keys ?(\w*) -->$", re.M)


def on_config(config: Any) -> None:
    # The pages are also read on GitHub, so a link must lead to the same heading in both places.
    config.mdx_configs["toc"]["slugify"] = slugify(case="lower")


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _MARKER.sub(lambda found: _key_table(found[1]), markdown)


def _key_table(section: str) -> str:
    """The keys of one section, with the defaults and the lines that `--help` shows."""
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for key, field in KEYS.items():
        if key.rpartition(".")[0] == section:
            meaning = re.sub(r"([|*\[\]])", r"\\\1", field.metadata["help"])
            lines.append(f"| `{key}` | `{field.default_factory()!r}` | {meaning} |")
    return "\n".join(lines)
