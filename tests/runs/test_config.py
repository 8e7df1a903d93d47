import pytest

from itgen import InputError
from itgen.config.loading import KEYS, config_text
from itgen.runs import Config, load_config

pytestmark = pytest.mark.slow


def from_text(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_are_read_as_people_mean_them(tmp_path, encoding):
    text = "candidates: 1e6\r\nsgld: {lr: 1e-3}\r\ndata: {path: é.csv, target: no, header: no}"
    config = from_text(tmp_path, text, encoding)
    assert (config.candidates, config.sgld.lr) == (10**6, 0.001)
    assert (config.data.path, config.data.target, config.data.header) == ("é.csv", "no", False)


def test_later_sources_win_and_reach_into_a_schedule():
    config = load_config({"sgld": {"lr": {"kind": "cosine", "start": 1}}}, {"sgld.lr.start": 2})
    assert config.sgld.lr == {"kind": "cosine", "start": 2}


@pytest.mark.parametrize(
    "text", ["1e-3", "null", "010", "true", "a: b", "=1+1", "2020-01-01", "<<"]
)
def test_stored_text_stays_text(tmp_path, text):
    config = load_config({"data.path": text, "data.target": text, "sgld.noise_std": 1e-7})
    sections = tuple({key.partition(".")[0] for key in KEYS})
    assert from_text(tmp_path, config_text(config, sections)) == config != Config()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sgld: {stepz: 3}", "did you mean sgld.steps"),
        ("clip_norm: 3", "did you mean sgld.clip_norm"),
        ("seed: 1\nseed: 2", "line 2.*set twice"),
        ("sgld: 3", "is a section"),
        ("- 1", "keys and values"),
        ("", "keys and values"),
        ("sgld: {lr: .nan}", "sgld.lr must be a finite"),
        ("sgld: {noise_std: -1}", "sgld.noise_std must"),
        ("sgld: {noise_std: 1, inverse_temperature: 1}", "only one"),
        ("sgld: {steps: 2.5}", "whole number"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("format: 2", "upgrade"),
        pytest.param("seed: " + "[" * 5000, "nested deeper", id="deep"),
        pytest.param(BOMB, "more than 200,000", id="aliases"),
        pytest.param("#" * 2**21, "larger than", id="large"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        from_text(tmp_path, text)


def test_one_value_stands_for_a_list_of_one():
    config = load_config({"data.path": "a.csv", "data.drop": "id", "pacbayes.hidden": 8})
    assert (config.data.drop, config.pacbayes.hidden) == (["id"], [8])
