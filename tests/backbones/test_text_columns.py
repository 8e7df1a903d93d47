import csv

import numpy as np
import pandas as pd
import pytest

from itgen.data import DataConfig, Encoder, load_split
from itgen.errors import InputError
from tests.backbones.tiny import reviews, write_tsv

ODD = ['"Opens a quote', "plain, with, commas", 'closes one"', '"Great" Film', "", "NA", "1,234"]
ODD += ["#1 pick", "01/02/2024", "naïve ☃ 映画", "long " * 40_000 + "end."]


def split_of(path, **options):
    return load_split(DataConfig(path=str(path), **options), seed=0)


def pairs(split):
    parts = (split.train, split.test, split.reserved)
    rows = ((x[-1], y) for part in parts for x, y in zip(part.inputs, part.targets, strict=True))
    return sorted((text, split.classes[target]) for text, target in rows)


@pytest.mark.parametrize("first", ["", "{braces}", "<html>", 'a "quote', "12"])
@pytest.mark.parametrize("text", [0, 1])
def test_a_file_of_tabs_needs_no_quoting(first, text, tmp_path):
    rows = [(first, "pos"), *((x[:99], "neg") for x in ODD[:-1]), *reviews(60)]
    path = write_tsv(tmp_path / "rows.tsv", [row[:: 1 - 2 * text] for row in rows])
    split = split_of(path, text=text, target=1 - text)
    assert pairs(split) == sorted(rows) and not split.warnings


@pytest.mark.parametrize("form", ["csv", "tsv", "quoted", "breaks.tsv", "jsonl", "parquet"])
def test_every_format_gives_the_texts_as_written(form, tmp_path):
    odd = ODD + ["two\nlines", "a\ttab"] * (form not in ("tsv", "quoted"))
    rows = [*reviews(40), *((text, "neg") for text in odd)]
    frame, path = pd.DataFrame(rows, columns=["review", "label"]), tmp_path / f"rows.{form}"
    if form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif form == "parquet":
        frame.to_parquet(path)
    else:
        quoting = csv.QUOTE_ALL if form == "quoted" else csv.QUOTE_MINIMAL
        frame.to_csv(path, sep="," if form == "csv" else "\t", index=False, quoting=quoting)
    split = split_of(path, text="review")
    assert pairs(split) == sorted(rows)
    assert list(split.encoder.encode_file(path)[:, 0]) == list(frame.review)
    assert "kept 1 row with an empty text" in split.summary
    assert csv.field_size_limit() == 131_072


def test_text_stands_beside_other_columns(tmp_path):
    frame = pd.DataFrame(reviews(60), columns=["review", "label"])
    frame = frame.assign(stars=np.arange(60) % 7 / 2, shop=["a", "b", "b"] * 20)
    frame[:40].to_csv(tmp_path / "rows.csv", index=False)
    frame[40:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    split = split_of(tmp_path / "rows.csv", text="Review", test_path=str(tmp_path / "test.csv"))
    assert split.feature_names == ("shop = a", "shop = b", "stars", "review")
    assert "3 features from 2 columns, and the text of 'review'" in split.summary
    encoder = Encoder.from_dict(split.encoder.to_dict())
    new = encoder.encode(frame[40:]).tolist()
    assert sorted(new) == sorted(split.test.inputs.tolist())
    assert [row[0] for row in new] == list(frame.shop[40:] == "a")
    frame.drop(columns="review").to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(InputError, match="lacks the column 'review'"):
        encoder.encode_file(tmp_path / "new.csv")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "new.txt",
            'good, fine\n"bad, dull\npoor, w1"\n',
            ["good, fine", '"bad, dull', 'poor, w1"'],
        ),
        ("new.txt", "one two three", ["one two three"]),
        ("new.csv", 'review\n"a, b"\n""\n"two\nlines"\nc\n', ["a, b", "", "two\nlines", "c"]),
        ("new.tsv", "review\na, b\nc, d\n", ["a, b", "c, d"]),
        ("new.csv", 'id,review\n1,"a\nb"\n2,\n', ["a\nb", ""]),
        ("new.tsv", '"a\nb"\t1\n"c\td"\t0\ne\t1\n', ["a\nb", "c\td", "e"]),
        ("new.tsv", "a, b\tpos\nc, d\tneg\n", ["a, b", "c, d"]),
    ],
)
def test_new_texts_come_with_or_without_other_columns(name, content, texts, tmp_path, caplog):
    path = write_tsv(tmp_path / "rows.tsv", [("review", "label"), *reviews(30)])
    encoder = split_of(path, text="review").encoder
    (tmp_path / name).write_text(content)
    assert list(encoder.encode_file(tmp_path / name)[:, 0]) == texts
    assert list(encoder.encode(texts)[:, 0]) == texts
    assert "do not line up" not in caplog.text


def test_the_fingerprint_reads_letter_case_and_copies_are_warned_of(tmp_path):
    def read(rows):
        return split_of(write_tsv(tmp_path / "rows.tsv", rows), text=0, target=1, drop=[2])

    rows = [(*row, k) for k, row in enumerate(reviews(60))]
    shouted = [(text.upper(), *rest) for text, *rest in rows]
    assert read(rows).fingerprint == read(rows[::-1]).fingerprint != read(shouted).fingerprint
    (warning,) = read(rows + [(text, label, -k) for text, label, k in rows[1:21]]).warnings
    assert warning.startswith("20 of 80 rows equal another row")


def test_refusals_name_the_fix(tmp_path):
    path = write_tsv(tmp_path / "rows.tsv", [("review", "label"), *reviews(60)])
    np.savez(tmp_path / "rows.npz", X=np.eye(30), y=np.arange(30) % 2)
    for options, message in [
        ({"path": path}, r"name its column in data\.text"),
        ({"path": path, "text": "reviw"}, "Did you mean 'review'"),
        ({"path": path, "text": "label"}, "change one"),
        ({"path": str(tmp_path / "rows.npz"), "text": 0}, r"remove data\.text"),
        ({"name": "digits", "text": 0}, "applies to your own file"),
    ]:
        with pytest.raises(InputError, match=message):
            load_split(DataConfig(**options), seed=0)
