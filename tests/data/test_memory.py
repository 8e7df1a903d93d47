import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import sparse

from itgen.data import DataConfig
from itgen.data.loading import split_in_memory
from itgen.data.readers.memory import original_labels
from itgen.errors import InputError
from tests.helpers import run_python


def split_of(inputs, targets, **options):
    return split_in_memory(inputs, targets, DataConfig(), seed=0, **options)


@pytest.fixture
def frame(table):
    return pd.DataFrame(table[1:], columns=table[0]).set_axis(range(900, 600, -1))


FORMS = {
    "frame": lambda x: x,
    "nullable": lambda x: x.convert_dtypes(),
    "objects": lambda x: x.astype(object),
    "categories": lambda x: x.astype({"city": "category", "joined": "datetime64[ns]"}),
    "arrow": lambda x: pa.table(x.reset_index(drop=True)),
    "columns": lambda x: x.to_dict("list"),
    "records": lambda x: x.to_dict("records"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_data_frame_is_read_as_its_file_would_be(form, frame, table, load, save, assert_same):
    inputs, expected = FORMS[form](frame.drop(columns="label")), load(table)
    split = split_of(inputs, frame.label)
    assert_same(split, expected, ids=False)
    encoded, encoder = expected.encoder.encode_file(save(table)), split.encoder
    np.testing.assert_allclose(pickle.loads(pickle.dumps(encoder)).encode(inputs), encoded)
    np.testing.assert_allclose(expected.encoder.encode(inputs), encoded)


def test_new_rows_are_matched_by_name_or_else_by_position(frame):
    inputs = frame.drop(columns="label")
    for trained in (inputs, inputs.to_numpy()):
        encoder = split_of(trained, frame.label, groups=np.arange(300) // 2).encoder
        encoded = encoder.encode(trained)
        np.testing.assert_array_equal(encoder.encode(inputs.to_numpy()[5:6]), encoded[5:6])
        np.testing.assert_array_equal(encoder.encode(inputs.to_numpy().tolist()), encoded)
        with pytest.raises(InputError, match="trained on 5 columns"):
            encoder.encode(frame.to_numpy())
    encoder = split_of(inputs, frame.label).encoder
    np.testing.assert_array_equal(encoder.encode(frame.iloc[:, ::-1]), encoder.encode(inputs))
    with pytest.raises(InputError, match="lacks the column 'age'"):
        encoder.encode(inputs.iloc[:, 1:])


def test_cells_of_several_types_and_a_column_named_y():
    random = np.random.default_rng(0)
    mixed = [[1.234, "n/a", None, pd.NA][k % 8] if k % 8 < 4 else k / 3 for k in range(400)]
    split = split_of({"y": mixed, "z": random.choice(["a", None], 400)}, np.arange(400) % 2)
    assert split.feature_names == ("y", "y is missing", "z = (empty)", "z = a")
    encoded = split.encoder.encode({"y": [1.234, "?"], "z": ["a", np.nan]})
    assert split.encoder.features[0].original(encoded[0, 0]) == pytest.approx(1.234, abs=1e-3)
    assert encoded[:, 1:].tolist() == [[0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize("wrap", [np.ndarray.tolist, torch.tensor, sparse.csr_array])
def test_arrays_of_any_library(wrap, assert_same):
    x = np.random.default_rng(0).normal(size=(12, 3))
    split = split_of(wrap(x), x[:, 0], kind="regression", test=False)
    assert_same(split, split_of(x, x[:, 0], kind="regression", test=False))
    assert (len(split.train), len(split.test), len(split.reserved)) == (7, 0, 5)
    assert set(split.train.targets) < set(x[:, 0])


@pytest.mark.parametrize("labels", [(0, 1), (-1.0, 2.5), (False, True), ("no", "yes")], ids=str)
def test_classes_come_back_as_the_labels_that_were_given(labels):
    targets = np.array(labels)[np.arange(60) % 2]
    split = split_of(np.arange(60.0)[:, None], pd.Series(targets))
    back = original_labels(split.classes, targets)
    assert (tuple(back), back.dtype) == (labels, targets.dtype)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (np.arange(60), np.arange(60) % 2, "reshape"),
        (np.ones((60, 2)), np.arange(59) % 2, "60 rows need one"),
        ([[1, 2], [3]], [0, 1], "differ in length"),
        ({"a": [1, 2], "b": [3]}, [0, 1], "one length"),
        (pd.DataFrame(np.eye(60)[:, :2], columns=["a", "a"]), np.arange(60) % 2, "two columns"),
    ],
)
def test_bad_rows_are_refused(inputs, targets, message):
    with pytest.raises(InputError, match=message):
        split_of(inputs, targets)


@pytest.mark.slow
def test_pandas_is_not_needed(tmp_path):
    (tmp_path / "pandas.py").write_text("raise ImportError")
    run_python(
        "-c",
        "from itgen.data import DataConfig, loading\n"
        "columns = {'a': [1.5, None, 3] * 20, 'b': ['x', 2] * 30}\n"
        "loading.split_in_memory(columns, [0, 0, 1] * 20, DataConfig(), seed=0)",
        cwd=tmp_path,
    )
