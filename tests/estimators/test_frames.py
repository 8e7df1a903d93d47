"""Data frames whose labels tell of another order than their positions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import itgen
from itgen.estimators import SGLDClassifier

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=[2020, 2021, 2022])
LABELS = (FRAME[2020] > 0).astype(int)
SHUFFLED = FRAME.sample(frac=1, random_state=0)


def test_a_series_in_another_order_is_warned_of():
    def warnings(source):
        claims = [itgen.Claim("late", given=source[2022] > 0)]
        return itgen.certify_held_out(
            lambda x: x[2020] > 0, SHUFFLED, LABELS[SHUFFLED.index], claims=claims
        ).warnings

    with pytest.warns(UserWarning, match="index of the claim 'late'"):
        assert warnings(FRAME)
    assert not warnings(SHUFFLED)
    with pytest.warns(UserWarning, match="index of groups"):
        SGLDClassifier(config={"sgld.steps": 1}).fit(
            SHUFFLED, LABELS[SHUFFLED.index], groups=pd.Series(np.arange(120) // 2)
        )


def test_reordered_columns_are_refused_where_they_are_read_by_position():
    estimator = SGLDClassifier(config={"sgld.steps": 1}).fit(FRAME, LABELS)
    posterior = itgen.pacbayes.SignNetwork(3)
    itgen.pacbayes.Learner(posterior, (FRAME, LABELS))
    for predict in (estimator.predict, lambda x: itgen.pacbayes.predict(posterior, x, seed=0)):
        np.testing.assert_array_equal(predict(FRAME), predict(FRAME.to_numpy()))
        with pytest.raises(itgen.InputError, match=r"begins \[2020, 2021, 2022\]"):
            predict(FRAME[[2022, 2021, 2020]])


def test_patients_in_an_index_or_among_held_out_columns_are_warned_of():
    patients = np.arange(120) // 4
    indexed = FRAME.set_axis(pd.MultiIndex.from_arrays([patients, range(120)]))
    indexed.index.names = ["patient_id", "visit_id"]
    with pytest.warns(UserWarning, match="'patient_id'.*30 values"):
        fitted = SGLDClassifier(config={"sgld.steps": 1}).fit(indexed, LABELS.to_numpy())
    assert sum("identifier" in text for text in fitted.report_.warnings) == 1

    def held_out(**options):
        rows = indexed.reset_index()
        return itgen.certify_held_out(lambda x: x[2020] > 0, rows, LABELS, **options).warnings

    with pytest.warns(UserWarning, match="'patient_id'"):
        assert held_out()
    assert not held_out(groups=patients)


@pytest.mark.parametrize("form", [lambda x: x, np.asarray, dict])
def test_groups_from_before_a_shuffle_are_warned_of_whatever_holds_the_inputs(form):
    inputs, labels = form(SHUFFLED.add_prefix("x")), LABELS[SHUFFLED.index]
    groups = pd.Series(np.arange(120) // 2)
    estimator = SGLDClassifier(config={"sgld.steps": 1})
    with pytest.warns(UserWarning, match="index of groups"):
        estimator.fit(inputs, labels, groups=groups)
    found = estimator.fit(inputs, labels, groups=groups[SHUFFLED.index]).report_.warnings
    assert not any("index of" in text for text in found)


@pytest.mark.parametrize("learned", [False, True])
def test_pac_bayes_reads_the_indices_too(learned):
    def warnings(inputs, groups):
        model, rows = itgen.pacbayes.SignNetwork(3), (inputs, LABELS[SHUFFLED.index])
        if learned:
            rows, groups = itgen.pacbayes.learn_prior(model, rows, steps=1, groups=groups), None
        return itgen.pacbayes.Learner(model, rows, groups=groups).report().warnings

    groups = pd.Series(np.arange(120) // 4)
    with pytest.warns(UserWarning, match="index of groups"):
        assert warnings(SHUFFLED, groups)
    with pytest.warns(UserWarning, match="'patient_id'"):
        assert warnings(SHUFFLED.set_axis(pd.Index(groups, name="patient_id")), None)
    assert not warnings(SHUFFLED, groups[SHUFFLED.index])


def test_rows_may_be_dicts():
    frame = FRAME.add_prefix("x")
    records = frame[frame.columns[::-1]].to_dict("records")
    for fitted_on in (frame, records):
        estimator = SGLDClassifier(config={"sgld.steps": 1}).fit(fitted_on, LABELS)
        np.testing.assert_array_equal(estimator.predict(records), estimator.predict(frame))


@pytest.mark.parametrize(
    "dress",
    [
        lambda x: x.assign(sex=["f", "m"] * 100),
        lambda x: x.assign(smokes=x.x0 > 0, id=range(200)).convert_dtypes(),
        lambda x: (100 * x).astype(int).assign(id=[f"r{k}" for k in range(200)]),
        lambda x: x.assign(notes=[[k] for k in range(200)]),
        lambda x: x.assign(sex="f").to_numpy(),
        lambda x: x.assign(id=np.arange(200) * 7 % 200).to_numpy(),
    ],
)
def test_held_out_copies_are_found_beside_text_and_ids(dress):
    random, patients = np.random.default_rng(0), np.arange(200) // 4
    cases, noise = random.normal(size=(2, 200, 12))

    def warnings(rows, **options):
        table = dress(pd.DataFrame(rows).add_prefix("x"))
        bound = itgen.certify_held_out(lambda x: np.zeros(len(x)), table, patients % 2, **options)
        return bound.warnings

    for jitter in (0, 0.02):
        with pytest.warns(UserWarning, match="copies"):
            assert warnings(cases[patients] + jitter * noise)
    assert not warnings(cases[patients] + 0.02 * noise, groups=patients)
    assert not warnings(cases)


def test_bins_are_read_as_categories():
    binned = pd.DataFrame({"bin": pd.cut(FRAME[2020], [-9, 0, 9])})
    estimator = SGLDClassifier().fit(binned, LABELS)
    assert (estimator.predict(binned) == LABELS).all()


def test_a_few_equal_held_out_rows_do_not_hide_copies_in_a_mixed_table():
    cases, noise = np.random.default_rng(0).normal(size=(2, 200, 12))
    rows = cases[np.arange(200) // 4] + 0.02 * noise
    rows[1] = rows[0]
    table = pd.DataFrame(rows).add_prefix("x").assign(sex="f")
    with pytest.warns(UserWarning):
        found = itgen.certify_held_out(lambda x: np.zeros(len(x)), table, np.zeros(200)).warnings
    assert len(found) == 2 and "1 of the 200" in found[0] and "near copies" in found[1]


def test_a_fractional_missing_value_is_known_in_either_precision():
    frame = FRAME.mask(np.outer(LABELS, [1] + [0] * (FRAME.shape[1] - 1)) > 0, -99.9)
    model = SGLDClassifier(config={"data.missing": [-99.9], "sgld.steps": 1}).fit(frame, LABELS)
    np.testing.assert_allclose(
        model.predict_proba(frame.astype("float32")), model.predict_proba(frame), atol=1e-4
    )


def test_an_estimators_own_training_rows_are_not_held_out():
    model = SGLDClassifier(config={"sgld.steps": 1}).fit(FRAME, LABELS)
    assert not itgen.certify_held_out(model, -FRAME, LABELS).warnings
    with pytest.warns(UserWarning, match="not held out"):
        itgen.certify_held_out(model, FRAME.copy(), LABELS)
    pipeline = make_pipeline(Normalizer(), model).fit(FRAME.to_numpy(), LABELS)
    with pytest.warns(UserWarning, match="not held out"):
        itgen.certify_held_out(pipeline, FRAME.to_numpy(), LABELS)


def test_columns_in_different_orders_are_warned_of_when_predicting():
    frame = FRAME.rename(columns="in {}".format)
    fitted = SGLDClassifier(config={"sgld.steps": 1}).fit(frame, LABELS)
    with pytest.warns(UserWarning, match="index of the column 'in 2022'"):
        fitted.predict(dict(frame.items()) | {"in 2022": SHUFFLED[2022]})
