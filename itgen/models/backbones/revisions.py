"""From the name of an encoder to a revision that can mean only one set of files."""

import contextlib
import dataclasses
import hashlib
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from itgen.data.text import printable
from itgen.errors import InputError
from itgen.models.config import DIGEST, FeaturesConfig

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            "features.backbone needs the transformers library: pip install 'itgen[pretrained]'"
        ) from None


def shown(config: FeaturesConfig) -> str:
    return printable(str(config.backbone), 300)


def pinned(config: FeaturesConfig) -> FeaturesConfig:
    """`config` with a Hub model's commit, or with a folder's absolute path and its digest.

    An encoder that is not the one of `config.revision` is refused.
    """
    if config.backbone is None:
        return config
    folder, wanted = os.path.abspath(os.path.expanduser(config.backbone)), config.revision
    if os.path.isdir(folder):
        if (digest := _digest(Path(folder))) != wanted and wanted is not None:
            raise InputError(
                f"the files in {printable(folder, 300)} are not those of the encoder that "
                f"features.revision pins ({printable(wanted, 80)}). Restore them, or name their "
                "folder in features.backbone. For a new run with this encoder, set "
                "features.revision to null"
            )
        return dataclasses.replace(config, backbone=folder, revision=digest)
    if not _HUB_NAME.fullmatch(config.backbone) or (wanted or "").startswith(DIGEST):
        raise InputError(
            f"there is no folder {shown(config)}. Set features.backbone to the folder that holds "
            "the encoder, or to a Hugging Face name such as facebook/dinov2-small"
        )
    if _COMMIT.fullmatch(wanted or ""):
        return config
    with refusing_failures(config):
        path = hub_file(config, "config.json")
    return dataclasses.replace(config, revision=path.parent.name)  # snapshots/COMMIT/config.json


def hub_file(config: FeaturesConfig, name: str) -> Path:
    download = library("huggingface_hub").hf_hub_download
    return Path(download(config.backbone, name, revision=config.revision))


@contextlib.contextmanager
def refusing_failures(config: FeaturesConfig) -> Iterator[None]:
    """Turn whatever the Hub or a damaged model makes a library raise into one message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # HTTP, JSON, safetensors and torch errors share no base class
        cause = printable(" ".join(str(error).split()), 240)
        if "trust_remote_code" in str(error) or "custom code" in str(error):
            raise InputError(
                f"the encoder {shown(config)} needs code of its own, which itgen never runs. "
                "Choose a model whose architecture is part of transformers"
            ) from None
        fix = "Save the model and its tokenizer there again, with save_pretrained"
        if not os.path.isdir(str(config.backbone)):
            fix = (
                "Check the name, features.revision and the connection to Hugging Face, or name a "
                "folder that holds the model"
            )
        raise InputError(f"cannot load the encoder {shown(config)} ({cause}). {fix}") from error


def _digest(folder: Path) -> str:
    """Of the names and bytes of the files at the folder's top, other than hidden ones."""
    digest = hashlib.sha256()
    try:
        for path in sorted(folder.iterdir(), key=lambda path: path.name):
            if path.is_file() and not path.name.startswith("."):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
                digest.update(os.fsencode(path.name) + b"\0" + content)
    except OSError as error:
        raise InputError(
            f"cannot read the encoder's file {error.filename} ({error.strerror}): check its "
            "permissions"
        ) from None
    return DIGEST + digest.hexdigest()
