"""A transformers model from a pinned revision, without running any code that came with it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from itgen.data.text import listed
from itgen.errors import InputError
from itgen.models.backbones.revisions import hub_file, library, shown
from itgen.models.config import FeaturesConfig


def load_model(config: FeaturesConfig) -> Any:
    """The model without its head, in float32 and evaluation mode.

    Weights that its files lack are NaN and not random, so that any output which reads one shows it.
    """
    transformers, options = library("transformers"), _options(config)
    if os.path.isfile(os.path.join(str(config.backbone), "adapter_config.json")):
        raise InputError(
            f"{shown(config)} holds an adapter, whose base model is not pinned by its files: merge "
            "it into the model, and save that in a folder of its own"
        )
    with _quiet(), torch.random.fork_rng(devices=[]):
        settings = transformers.AutoConfig.from_pretrained(config.backbone, **options)
        if getattr(settings, "quantization_config", None) or settings.model_type == "timm_wrapper":
            raise InputError(
                f"{shown(config)} is a timm model or a quantized one. Choose a plain transformers "
                "model, such as microsoft/resnet-50"
            )
        # A model's config may name an attention kernel on the Hub, which is code too.
        model, found = transformers.AutoModel.from_pretrained(
            config.backbone,
            config=settings,
            dtype=torch.float32,
            attn_implementation="eager",
            weights_only=True,
            output_loading_info=True,
            **options,
        )
    weights = model.eval().requires_grad_(False).state_dict()
    for name in found["missing_keys"]:
        if name in weights and weights[name].is_floating_point():
            weights[name].fill_(torch.nan)
    return model


def load_tokenizer(config: FeaturesConfig) -> Any:
    with _quiet():
        auto = library("transformers").AutoTokenizer
        tokenizer = auto.from_pretrained(config.backbone, **_options(config))
    # Without its files, transformers makes up a tokenizer for which every word is unknown.
    if len(known := tokenizer.get_vocab()) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(
            f"the tokenizer of {shown(config)} knows only {listed(sorted(known))}: save its files "
            "beside the model, with tokenizer.save_pretrained"
        )
    return tokenizer


def image_settings(config: FeaturesConfig) -> dict[str, Any]:
    """The model's preprocessor_config.json, which a folder may lack."""
    name = "preprocessor_config.json"
    if not os.path.isdir(folder := str(config.backbone)):
        path = hub_file(config, name)
    elif not (path := Path(folder, name)).is_file():
        return {}
    return dict(json.loads(path.read_bytes()))


def _options(config: FeaturesConfig) -> dict[str, Any]:
    local = os.path.isdir(str(config.backbone))
    place = {"local_files_only": True} if local else {"revision": config.revision}
    return {"trust_remote_code": False, **place}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Its tables of unused heads and missing poolers would only alarm. Downloads keep their bar."""
    logging, hub = library("transformers").utils.logging, library("huggingface_hub.utils")
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    bars = bars and not hub.are_progress_bars_disabled()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()
        hub.enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
