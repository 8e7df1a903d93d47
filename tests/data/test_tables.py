"""Files as people save them give the clean file's split, or a message that names the cause."""

import csv
import datetime
import io

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from itgen.data import DataConfig, limits, load_split
from itgen.data.readers import delimited
from itgen.errors import InputError


def respelled(table, column, spell):
    return [table[0]] + [
        [spell(cell) if i == column and cell is not None else cell for i, cell in enumerate(row)]
        for row in table[1:]
    ]


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(columns):
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def by_name(table):
    return {name: list(cells) for name, *cells in zip(*table, strict=True)}


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "byte-order mark": lambda t, text: text(t).encode("utf-8-sig"),
    "windows-1252": lambda t, text: text(t, lineterminator="\r\n").encode("cp1252"),
    "utf-16": lambda t, text: text([["Title"], *t], delimiter="\t").encode("utf-16"),
    "utf-16 unmarked": lambda t, text: text(t).encode("utf-16-be"),
    "old mac": lambda t, text: text(t, lineterminator="\r"),
    "no last line end": lambda t, text: text(t).rstrip(),
    "all quoted": lambda t, text: text(t, quoting=csv.QUOTE_ALL),
    "sep line": lambda t, text: "sep=|\n" + text(t, delimiter="|"),
    "spaces": lambda t, text: text(t, delimiter=";").replace(";", " ; "),
    "space before quote": lambda t, text: text(t, delimiter=";", quoting=1).replace(";", "; "),
    "decimal comma": lambda t, text: text(respelled(t, 1, german), delimiter=";"),
    "thousands": lambda t, text: respelled(t, 1, "${:,}".format),
    "exponent": lambda t, text: respelled(t, 1, "{:.8E}".format),
    "brackets": lambda t, text: respelled(t, 0, lambda x: f"({-x})" if x < 0 else f"{x}.0"),
    "missing as NA": lambda t, text: [["NA" if c is None else c for c in row] for row in t],
    "letter case": lambda t, text: [[n.upper() for n in t[0]], *respelled(t, 2, str.upper)[1:]],
    "day first": lambda t, text: respelled(t, 4, "{:%d/%m/%Y}".format),
    "month first": lambda t, text: respelled(t, 4, "{:%m/%d/%y}".format),
    "month name": lambda t, text: respelled(t, 4, "{:%B %d, %Y}".format),
    "offset": lambda t, text: respelled(t, 4, "{}T02:30:00+02:30".format),
    "titles": lambda t, text: [["Customers"], [], ["Saved", "2024-01-01", "", "", "", ""], *t],
    "line break in title": lambda t, text: [["Customers\nof 2024", "", "", "", "", ""], *t],
    "units": lambda t, text: [t[0], ["years", "EUR", "", "", "", ""], *t[1:]],
    "group names": lambda t, text: [["person", "", "", "account", "", "result"], *t],
    "empty rows": lambda t, text: [*t[:9], [], ["  "], *t[9:], [""] * 6, []],
    "comments": lambda t, text: [["# exported"], *t[:9], ["# checked"], *t[9:]],
    "footer": lambda t, text: [*t, [], ["Source: a survey"]],
    "repeated header": lambda t, text: [*t[:99], t[0], *t[99:]],
    "totals": lambda t, text: [*t, ["Total", 12345, "", "", "", "300"]],
    "trailing separator": lambda t, text: [t[0], *([*row, ""] for row in t[1:])],
    "xlsx": lambda t, text: workbook(data=t),
    "xlsx with notes": lambda t, text: workbook(
        notes=[["Read me"]], data=[[], [None, "Title"], *([None, *row] for row in t)]
    ),
    "parquet": lambda t, text: parquet(by_name(t)),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["label", "-1"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.long
def test_a_file_saved_another_way_gives_the_same_split(
    form, target, table, as_text, load, save, assert_same
):
    clean, content = load(table), FORMS[form](table, as_text)
    assert_same(load(content, target=target), clean)
    expected = clean.encoder.encode_file(save(table))
    np.testing.assert_allclose(clean.encoder.encode_file(save(content)), expected, atol=1e-6)


def test_the_order_of_columns_changes_nothing(table, load, assert_same):
    assert_same(load([row[::-1] for row in table]), load(table))


@pytest.mark.parametrize("columns", [range(6), (2, 3, 5)], ids=["mixed", "words only"])
def test_a_header_is_told_from_data(columns, table, load, assert_same):
    order = [*sorted(columns[:-1], key=table[0].__getitem__), 5]
    rows = [[row[i] for i in order] for row in table]
    assert_same(load(rows[1:], target=-1), load(rows, target=-1), ids=False)


def test_names_that_are_numbers(table, load, save):
    rows = [[2001, 2002, "label"], *([row[0], row[1], row[5]] for row in table[1:])]
    with pytest.raises(InputError, match=r"Set data\.header"):
        load(rows, target=-1)
    split = load(rows, target=-1, header=True)
    assert split.feature_names[:2] == ("2001", "2002")
    assert len(split.encoder.encode_file(save([row[:2] for row in rows[:4]]))) == 3


def test_a_test_file_in_the_style_of_adult(table, as_text, load, save):
    test = "|1x3 title\n" + as_text(table[201:], lineterminator=".\n")
    split = load(table[1:201], target=-1, test_path=save(test, "test.csv"))
    assert len(split.test) == 100
    assert split.test.targets.sum() == sum(row[-1] == "good" for row in table[201:])
    assert (split.classes, split.warnings) == (("bad", "good"), ())


def test_a_test_file_is_matched_by_name(table, load, save, assert_same):
    test = [table[0], *table[201:]]
    straight = load(table[:201], test_path=save(test, "test.csv"))
    assert_same(load(table[:201], test_path=save([r[::-1] for r in test], "test.csv")), straight)
    with pytest.raises(InputError, match="lacks the column 'age'"):
        load(table[:201], test_path=save([row[1:] for row in test], "test.csv"))
    test[3][0] = "inf"
    with pytest.raises(InputError, match=r"test\.csv, line 4"):
        load(table[:201], test_path=save(test, "test.csv"))


def test_ambiguous_numbers_need_evidence_or_the_option(table, as_text, load, assert_same):
    whole = respelled(table, 1, round)
    text = as_text(respelled(whole, 1, german), delimiter=";")
    with pytest.raises(InputError, match=r"line \d+: '\d\.\d{3}' .* data\.decimal"):
        load(text)
    assert_same(load(text, decimal="comma"), load(whole))
    shown = respelled(respelled(whole, 1, german), 0, "{},0".format)
    assert_same(load(as_text(shown, delimiter=";")), load(whole))
    assert "income" not in str(load(text, drop=["income"]).feature_names)


def test_three_decimals_throughout_are_decimals(table, as_text, load, save, assert_same):
    rows = respelled(table, 1, lambda x: f"{1 + x % 8:.3f}")
    split = load(as_text(rows, delimiter=";"))
    assert_same(split, load(rows))
    assert_same(split, load(as_text(rows, delimiter=";").replace(".", ",")))
    inputs = split.encoder.encode_file(save(as_text(rows[:2], delimiter=";")))
    np.testing.assert_array_equal(inputs, split.encoder.encode_file(save(rows[:2])))


@pytest.mark.slow
def test_a_file_of_many_blocks_keeps_its_rows_and_lines(table, load, assert_same, monkeypatch):
    clean = load(table)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 100)
    assert_same(load(table), clean)
    assert_same(load(respelled(table, 2, lambda city: city.replace(" ", "\n"))), clean)
    with pytest.raises(InputError, match="line 281: column 'age'"):
        load(with_cell(table, 280, 0, "inf"))


def test_the_names_that_pandas_gives_an_array(table, load):
    rows = [[i, row[0], row[0] ** 2, -row[0], int(row[3])] for i, row in enumerate(table[1:])]
    assert load([["", 0, 1, 2, 3], *rows], target="3").feature_names == ("0", "1", "2")


def test_the_header_that_numpy_writes(table, load, assert_same):
    rows = [["a", "b", "label"], *([row[0], -row[0] / 4, int(row[3])] for row in table[1:])]
    text = "# " + "\n".join(" ".join(map(str, row)) for row in rows) + "\n"
    assert_same(load(text), load(rows))


def test_a_workbook_number_is_never_taken_for_thousands(table, load, assert_same):
    rows = respelled(table, 1, lambda x: round(1.001 + x % 8, 3))
    assert_same(load(workbook(data=respelled(rows, 0, "{},0".format))), load(rows))


@pytest.mark.slow
def test_ambiguous_dates_need_the_option(table, load, assert_same):
    early = respelled(table, 4, lambda date: date.replace(day=date.day % 12 + 1))
    rows = respelled(early, 4, "{:%m/%d/%Y}".format)
    with pytest.raises(InputError, match=r"dmy or mdy\. Set data\.date_order"):
        load(rows)
    assert_same(load(rows, date_order="mdy"), load(early))
    year_first = respelled(table, 4, "{:%y/%m/%d}".format)
    with pytest.raises(InputError, match="dmy or ymd"):
        load(year_first)
    assert_same(load(year_first, date_order="ymd"), load(table))
    rows[5][4], rows[6][4], rows[7][4] = "01/31/2020", "02/20/2020", "31/01/2020"
    with pytest.raises(InputError, match="line 8: '31/01/2020'"):
        load(rows)


def test_several_sheets_with_tables_need_the_option(table, load, assert_same):
    book = workbook(old=table[:100], new=table)
    with pytest.raises(InputError, match=r"'old', 'new': name one in data\.sheet"):
        load(book)
    assert_same(load(book, sheet="new"), load(table))


def test_another_encoding_by_the_option(table, as_text, load):
    text = as_text(respelled(table, 5, {"good": "да", "bad": "нет"}.get)).replace("ö", "o")
    assert load(text.encode("cp1251"), encoding="cp1251").classes == ("да", "нет")


def test_parquet_types(table, load, assert_same):
    columns = by_name(table)
    typed = {
        **columns,
        "income": pa.array(columns["income"], pa.float32()),
        "city": pa.array(columns["city"]).dictionary_encode(),
        "joined": [datetime.datetime.combine(day, datetime.time()) for day in columns["joined"]],
        "__index_level_0__": list(range(300)),
    }
    assert_same(load(parquet(typed), target=-1), load(table))
    vectors = {"v": [[age, -age] for age in columns["age"]], "label": columns["label"]}
    assert load(parquet(vectors)).feature_names == ("v_0", "v_1")
    with pytest.raises(InputError, match=r"column 'extra' .* data\.drop"):
        load(parquet({**columns, "extra": [{"a": 1}] * 300}))


def with_cell(table, row, column, value):
    table[row][column] = value
    return table


REFUSALS = {
    "line 251 has 7 fields where the other rows have 6": lambda t, text: [*t[:250], [*t[1], 1]],
    "line 3 has 5 fields": lambda t, text: [*t[:2], t[2][1:], *t[3:]],
    "line 301 has . fields.*truncated": lambda t, text: text(t)[:-25],
    "line 301: the file looks truncated": lambda t, text: text(t)[:-2],
    "line 251: a quote is not closed": lambda t, text: (
        text(t[:250]) + '1,2,a,True,2020-01-01,"good\n' + "1,2,a,True,2020-01-01,bad\n" * 9
    ),
    "line 11 has 1 field": lambda t, text: [*t[:9], [], ["Second part"], *t[9:]],
    "header has 4 names": lambda t, text: [t[0][2:], *t[1:]],
    "line 9: column 'age' holds an infinite": lambda t, text: with_cell(t, 8, 0, "-Inf"),
    "line 9: 'about 5' is not a number": lambda t, text: with_cell(t, 8, 0, "about 5"),
    "line 9: '2021-02-30' is not a date": lambda t, text: with_cell(t, 8, 4, "2021-02-30"),
    "numbers with a unit": lambda t, text: respelled(t, 0, "{} kg".format),
    "two columns named 'age'": lambda t, text: with_cell(t, 0, 1, "age"),
    "no rows of data": lambda t, text: t[:1],
    "is empty": lambda t, text: "",
    "not a text file": lambda t, text: np.random.default_rng(0).bytes(5000),
    "looks like JSON": lambda t, text: '[{"a": 1}]\n' * 50,
    "corrupt data file": lambda t, text: workbook(data=t)[:-100],
    "corrupt Parquet file": lambda t, text: parquet(by_name(t))[:-100],
    "no column to learn from": lambda t, text: [[row[-1]] for row in t],
    "bring more rows": lambda t, text: t[:12],
}


@pytest.mark.slow
@pytest.mark.parametrize("message", REFUSALS)
def test_a_faulty_file_is_refused_with_its_cause(message, table, as_text, load):
    with pytest.raises(InputError, match=message):
        load(REFUSALS[message](table, as_text), target=-1)


def test_a_wrong_extension_is_named(save):
    with pytest.raises(InputError, match="not a valid xlsx file"):
        load_split(DataConfig(path=save("a,b\n", "book.XLSX")), seed=0)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("FILE_BYTES", 1000, "bytes in"),
        ("COLUMNS", 5, "columns in"),
        ("CLASSES", 1, "classes in"),
        ("CATEGORIES", 3, "categories in column 'city'"),
        ("FEATURES", 9, "features of"),
        ("VALUES", 1799, "values in"),
        ("VALUES", 1800, "values after encoding"),
    ],
)
def test_limits(limit, value, message, table, load, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=f"{message}.*above the limit"):
        load(table)
