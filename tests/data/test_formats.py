"""Further formats give the split of the same rows as CSV."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from itgen.data import DataConfig, limits, load_split
from itgen.data.readers import workbook
from itgen.errors import InputError


def zipped(content, *more):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("rows.csv", "__MACOSX/._rows.csv", *more):
            archive.writestr(name, content)
    return file.getvalue()


def arff(table, sparse=False):
    head = """% people
@RELATION 'some people'
@attribute age INTEGER
@attribute\tincome real
@attribute 'city' {Köln, 'New York', "Paris, TX", NA}
@attribute member string
@attribute joined date "yyyy-MM-dd"
@attribute label {bad,good}

@data
"""
    rows = [["?" if cell is None else f"'{cell}'" for cell in row] for row in table[1:]]
    if sparse:
        rows = [
            [f"{k} {x}" for k, x in enumerate(row) if x not in ("'0'", "'bad'")] for row in rows
        ]
    return head + "".join(("{%s}\n" if sparse else "%s\n") % ",".join(row) for row in rows)


def json_lines(table, spell=lambda row: row):
    rows = [spell(dict(zip(table[0], row, strict=True))) for row in table[1:]]
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def r_table(table, separator=" ", names=None):
    def cell(value):
        return "NA" if value is None else f'"{value}"' if isinstance(value, str) else str(value)

    named = zip(names or map(str, range(1, 301)), table[1:], strict=True)
    rows = [table[0], *([name, *row] for name, row in named)]
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


FORMS = {
    "gzip": lambda t, text: gzip.compress(text(t).encode()),
    "bzip2": lambda t, text: bz2.compress(text(t).encode("cp1252")),
    "xz": lambda t, text: lzma.compress(text(t, delimiter=";").encode("utf-16")),
    "zstd": lambda t, text: pa.compress(text(t).encode(), "zstd", asbytes=True),
    "zip": lambda t, text: zipped(text(t)),
    "arff": lambda t, text: arff(t),
    "arff, sparse": lambda t, text: arff(t, sparse=True),
    "arff, packed": lambda t, text: gzip.compress(arff(t).replace("\n", "\r\n").encode("cp1252")),
    "json lines": lambda t, text: json_lines(t),
    "json lines, marked": lambda t, text: json_lines(t).replace("\n", "\r\n\n").encode("utf-16"),
    "json lines, absent keys": lambda t, text: json_lines(
        t, lambda row: {key: x for key, x in reversed(row.items()) if x is not None}
    ),
    "json lines, mixed types": lambda t, text: json_lines(
        t, lambda row: row | {"income": row["income"] or "n/a"}
    ),
    "write.table": lambda t, text: r_table(t),
    "write.table, commas": lambda t, text: r_table(t, ","),
    "write.table, named": lambda t, text: r_table(t, "\t", [f"case {k}" for k in range(300)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_another_format_gives_the_same_split(form, table, as_text, load, save, assert_same):
    clean, content = load(table), FORMS[form](table, as_text)
    split = load(content)
    assert_same(split, clean)
    expected = clean.encoder.encode_file(save(table))
    for encoder in (clean.encoder, split.encoder):
        np.testing.assert_allclose(encoder.encode_file(save(content)), expected, atol=1e-6)


def test_an_arff_header_names_the_target_its_classes_and_coded_categories(load):
    head = (
        "@relation r\n@attribute a {1,2,3}\n@attribute b integer\n@attribute z {n,y,rare}\n@data\n"
    )
    split = load(head + "".join(f"{k % 3 + 1},{k}.5,{'ny'[k % 2]}\n" for k in range(90)))
    assert (split.classes, split.warnings) == (("n", "rare", "y"), ())
    assert split.feature_names == ("a = 1", "a = 2", "a = 3", "b")
    assert split.encoder.features[1].median % 1 == 0.5


def test_nested_json_becomes_columns(load):
    rows = [{"size": {"w": k / 3}, "v": [k / 7, -k / 9], "label": k % 2} for k in range(60)]
    split = load("\n".join(map(json.dumps, rows)))
    assert split.feature_names == ("size.w", "v_0", "v_1")


@pytest.mark.parametrize("dense", [False, True])
def test_libsvm_columns_are_its_indices(dense, load, save, assert_same):
    x = np.random.default_rng(0).integers(10, 60, (200, 3)) * (np.arange(600) % 4 > 0).reshape(
        -1, 3
    )
    pairs = [" ".join(f"{k}:{v}" for k, v in enumerate(row, 1) if v or dense) for row in x]
    text = "# made up\n" + "".join(f"{k % 2 * 2 - 1:+} {row}\n" for k, row in enumerate(pairs))
    rows = [["label", "feature_1", "feature_2", "feature_3"]]
    rows += [[k % 2 * 2 - 1, *row] for k, row in enumerate(x.tolist())]
    split = load(text, target=0)
    assert_same(split, load(rows))
    expected = split.encoder.encode([[0, 7, 0]])
    for new in ("1 2:7\n", "2:7 9:1"):
        np.testing.assert_array_equal(split.encoder.encode_file(save(new)), expected)


def test_clock_times_and_decimal_commas_are_not_taken_for_other_formats(load):
    times = "".join(f"{k % 2} {10 + k % 3}:{10 + k % 50} 17:{59 - k % 40}\n" for k in range(80))
    assert [feature.kind for feature in load(times, target=0).encoder.features] == ["date"] * 2
    with pytest.raises(InputError, match="header has 3 names"):
        load("id,x,label\n" + "".join(f"{k},{k % 7},5,{'ab'[k % 2]}\n" for k in range(1, 80)))


REFUSALS = {
    "no valid ARFF file.*Lima.*line 12": lambda t: arff([*t[:2], [1, 2, "Lima", *t[2][3:]]]),
    "no rows of data": lambda t: arff(t[:1]),
    "line 301 is no JSON object": lambda t: json_lines(t) + '{"age": 3, "inc',
    "line 41 is not in the LIBSVM": lambda t: "1 1:0.5 2:3\n" * 40 + "0 2:1 1:x\n" + "0 1:2\n" * 9,
    "truncated or corrupt": lambda t: gzip.compress(json_lines(t).encode())[:-40],
    "several files": lambda t: zipped("a,b\n", "more.csv"),
    "compressed Parquet file": lambda t: gzip.compress(b"PAR1\x15" + bytes(99)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_faulty_file_is_refused_with_its_cause(message, table, load):
    with pytest.raises(InputError, match=message):
        load(REFUSALS[message](table))


def test_the_limit_on_bytes_holds_after_unpacking(load, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 10_000)
    with pytest.raises(InputError, match="when unpacked"):
        load(gzip.compress(b"x,label\n" + b"1,a\n" * 9000))


def test_the_empty_cells_of_formatted_rows_are_never_read(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in [["x", "label"], *([k / 3, k % 2] for k in range(60))]:
        book.active.append(row)
    for row in range(40, 90):
        book.active.cell(row, 16_384).number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    cells, text = [], workbook._text
    monkeypatch.setattr(workbook, "_text", lambda value: cells.append(value) or text(value))
    assert "60 rows" in load_split(DataConfig(path=str(tmp_path / "a.xlsx")), seed=0).summary
    assert None not in cells
