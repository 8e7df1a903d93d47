import subprocess
import sys

import pytest

from itgen.errors import InputError
from itgen.models import FeaturesConfig, ModelConfig


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "resnet"}, "model.kind"),
        ({"activation": "gelu"}, "model.activation"),
        ({"norm": "batch"}, "model.norm"),
        ({"bias": "no"}, "model.bias"),
        ({"init_scale": 0}, "model.init_scale"),
        ({"kernel": 4}, "model.kernel must be odd"),
        ({"kind": "mlp", "hidden": 64}, "model.hidden must be a list"),
        ({"kind": "mlp", "hidden": [64, 0]}, "model.hidden"),
        ({"kind": "mlp", "hidden": []}, "model.hidden is empty"),
        ({"hidden": [64]}, "set model.kind to mlp"),
        ({"kind": "mlp", "max_pool": [True]}, "model.max_pool is for"),
        ({"kind": "cnn", "max_pool": [True]}, "each of the 2 layers"),
        ({"kind": "cnn", "max_pool": [1, 0]}, "true or false"),
        ({"factory": "mine"}, "module:function"),
        ({"factory": "nets/mine.py:build"}, "module:function"),
        ({"factory": "mine:build", "kind": "cnn"}, "builds the whole network"),
    ],
)
def test_a_bad_model_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ModelConfig(**options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kind", "fourier"),
        ("power", 0),
        ("power", float("nan")),
        ("damping", -1),
        ("whiten", 0),
        ("whiten", True),
        ("angles", 0),
        ("frequency", 0.6),
        ("scales", 1.5),
        ("grid", -2),
        ("align", "yes"),
        ("center", None),
    ],
)
def test_bad_features_are_refused(key, value):
    with pytest.raises(InputError, match=f"features.{key}"):
        FeaturesConfig(**{key: value})


def test_the_configs_load_no_numerical_library():
    code = (
        "import sys; from itgen.models import FeaturesConfig, ModelConfig; "
        "sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
