import shutil

import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image

from itgen.cli import main
from itgen.errors import InputError
from itgen.estimators import PacBayesClassifier
from itgen.runs import Predictor, load_config, run_comparison, run_pacbayes, run_sgld
from itgen.runs.prepare import prepare
from itgen.runs.result import PRETRAINED
from itgen.studies import run_gap, run_sweep
from tests.backbones import tiny

pytestmark = pytest.mark.slow

QUICK = {
    "sgld": {"steps": 6, "evaluate_every": 6, "noise_std": 0.01},
    "pacbayes": {"steps": 2, "evaluate_every": 2, "prior_steps": 20, "hidden": []},
    "gap": {"supersamples": 2, "splits": 2, "workers": 1},
    "sweep": {"workers": 1, "grid": {"sgld.lr": [1, 2]}},
    "trainer": {"accelerator": "cpu", "progress": False},
}


def text_config(path, rows, backbone, *more):
    data = {"path": tiny.write_tsv(path, rows), "text": 0, "target": 1}
    return load_config(QUICK, {"data": data, "features.backbone": str(backbone)}, *more)


def test_a_run_on_images_resumes_and_predicts_with_its_own_encoder_only(tmp_path, capsys):
    model, moved, out = tmp_path / "model", tmp_path / "moved", tmp_path / "run"
    given = {"data.path": tiny.write_images(tmp_path / "pets", 60)}
    config = load_config(QUICK, given, {"features.backbone": tiny.save_vit(model)})
    run = run_sgld(config, out)
    assert run.config().features.revision in run.result()["data"]["summary"]
    assert PRETRAINED in run.result()["notes"]
    new = tiny.write_images(tmp_path / "new", 12, seed=1)
    shutil.copytree(model, moved)
    tiny.save_vit(model, seed=1)
    for refused in (
        lambda: Predictor(out).predict_file(new),
        lambda: run_sgld(config, out, resume=True),
    ):
        with pytest.raises(InputError, match="not those of the encoder"):
            refused()
    capsys.readouterr()
    assert main(["predict", str(out), new, "--features.backbone", str(moved)]) == 0
    names = [f"{('blue', 'red')[k % 2]}/{k}.png" for k in [*range(0, 12, 2), *range(1, 12, 2)]]
    lines = ["prediction,file", *(f"{name.partition('/')[0]},{name}" for name in names)]
    assert capsys.readouterr().out.splitlines() == lines
    longer = ["--resume", f"--out={out}", "--sgld.steps=7", f"--features.backbone={moved}"]
    assert main(["train", *longer]) == 0 and run.result()["steps"] == 7
    assert "you answer for it" in " ".join(capsys.readouterr().out.split())


def test_only_used_rows_are_embedded_and_only_reserved_ones_shape_the_map(bert, tmp_path, embedded):
    sizes = {"data.reserved": 20, "data.test_size": 5, "data.train_size": 10, "features.whiten": 4}
    config = text_config(tmp_path / "rows.tsv", tiny.reviews(100), bert, sizes)
    prepare(config)
    prepared = prepare(config)
    split = prepared.split
    assert {x for x in embedded if "fox" not in x} == set(split.reserved.inputs[:, 0])
    assert prepared.problem.shape == (4,) and len([x for x in embedded if "fox" not in x]) == 35


def test_a_comparison_says_who_answers_for_the_encoder(bert, tmp_path):
    config = text_config(
        tmp_path / "rows.tsv",
        tiny.reviews(100),
        bert,
        {"compare.parts": ["sgld", "held-out"], "model.epochs": 2},
    )
    parts = run_comparison(config, tmp_path / "out")
    assert all(PRETRAINED in part.result()["notes"] for part in parts)
    assert len({part.config().features.revision for part in parts} - {None}) == 1
    texts = ["good great fine good great w1 w2", "bad dull poor bad dull w1 w2"]
    assert Predictor(tmp_path / "out" / "sgld").predict(texts) == ["pos", "neg"]
    assert main(["report", str(tmp_path / "out" / "sgld")]) == 0
    assert "you answer for it" in (tmp_path / "out" / "sgld" / "report.html").read_text("utf-8")


@pytest.mark.parametrize("study", [run_gap, run_sweep])
def test_a_study_is_pinned_to_its_encoder(study, bert, tmp_path):
    model = shutil.copytree(bert, tmp_path / "model")
    config = text_config(tmp_path / "rows.tsv", tiny.reviews(80), model)
    study(config, tmp_path / "out")
    assert PRETRAINED in (tmp_path / "out" / "result.json").read_text()
    assert load_config(tmp_path / "out" / "config.yaml").features.revision.startswith("sha256:")
    tiny.save_bert(model, seed=1)
    with pytest.raises(InputError, match="not those of the encoder"):
        study(config, tmp_path / "out", resume=True)


def test_a_prior_that_saw_these_texts_in_another_form_is_refused(bert, tmp_path):
    def run(name, rows, **settings):
        own = {"pacbayes": {"prior_fraction": 0, **settings}}
        config = text_config(tmp_path / f"{name}.tsv", rows, bert, own)
        return run_pacbayes(config, tmp_path / name)

    rows = tiny.reviews(120)
    prior = {"prior_run": str(run("prior", rows).path)}
    edited = [(f"{text.upper()} !", label == "pos") for text, label in rows]
    with pytest.raises(InputError, match="saw about"):
        run("edited", edited, independent_prior=True, **prior)
    with pytest.raises(InputError, match="cannot rule out"):
        run("unsure", tiny.reviews(60, seed=1), **prior)
    assert run("other", tiny.reviews(60, seed=1), independent_prior=True, **prior).result()["n"] > 9


def test_a_prior_that_saw_these_images_before_they_were_resized_is_refused(vit, tmp_path):
    def run(name, **settings):
        own = {"data.path": str(tmp_path / name), "pacbayes": {"prior_fraction": 0, **settings}}
        own["features"] = {"backbone": vit, "image_size": 40}
        return run_pacbayes(load_config(QUICK, own), tmp_path / f"{name}-run")

    tiny.write_images(tmp_path / "first", 100)
    for path in shutil.copytree(tmp_path / "first", tmp_path / "second").rglob("*.png"):
        Image.open(path).resize((30, 30)).save(path)
    with pytest.raises(InputError, match="saw about"):
        run("second", prior_run=str(run("first").path), independent_prior=True)


def test_an_encoder_that_was_tuned_for_such_a_task_is_warned_of(tmp_path):
    model = tiny.save_bert(tmp_path / "model", kind=transformers.BertForSequenceClassification)
    (warning,) = prepare(text_config(tmp_path / "rows.tsv", tiny.reviews(40), model)).split.warnings
    assert "was fine-tuned" in warning


def test_an_estimator_reads_text_beside_numbers(bert):
    frame = pd.DataFrame(tiny.reviews(100), columns=["review", "label"])
    labels, frame["noise"] = frame.pop("label"), np.random.default_rng(0).normal(size=100)
    config = {"data.text": "review", "features.backbone": bert, **QUICK}
    fitted = PacBayesClassifier(hidden=[], random_state=0, config=config).fit(frame, labels)
    assert np.array_equal(fitted.predict(frame), fitted.predict(frame.copy()))
    assert fitted.score(frame, labels) > 0.7
