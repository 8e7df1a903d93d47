"""The `data` section of a config."""

import codecs
from dataclasses import dataclass

from itgen._options import option
from itgen.errors import InputError, check_choice, check_integer

BUILT_IN = (
    "digits",
    "breast-cancer",
    "mnist",
    "fashion-mnist",
    "cifar10",
    "adult",
    "mnist17",
    "mnist49",
    "mnist56",
    "mnist-low-high",
)
# Raised when the same file comes to give other features or classes, so that older runs can resume.
RULES = 2
# Data in memory takes these too. It has neither a path nor a name, just like the default set.
OWN_DATA_OPTIONS = ("classes", "missing", "decimal", "date_order")
_FILE_OPTIONS = ("test_path", "target", "header", "encoding", "sheet")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which data to load, how to read it, and how to split it.

    Its arguments are the `data` keys of a config.

    Examples:
        >>> itgen.data.DataConfig(path="patients.csv", target="diagnosis").target
        'diagnosis'
    """

    name: str | None = option(
        None, f"a built-in set: {', '.join(BUILT_IN)}; digits unless a path is given"
    )
    root: str | None = option(None, "the folder with a built-in set's files; else they are fetched")
    path: str | None = option(
        None,
        "your data: a table (CSV, xlsx, Parquet, ARFF, LIBSVM, JSON Lines), npz, npy, or a "
        "folder with a sub-folder of images for each class",
    )
    test_path: str | None = option(None, "a file of test rows; else they are drawn from the path")
    target: str | int | None = option(
        None,
        "the label column: its name, or its position (0 is the first, -1 the last); for an "
        "npy file, also the path of an npy file of labels",
    )
    group: str | int | None = option(
        None, "the column that names each row's group, such as a patient; sizes then count groups"
    )
    text: str | int | None = option(None, "the column of free text, for features.backbone to read")
    train_size: int | None = option(None, "n, the rows trained on; by default all that are left")
    test_size: int | None = option(None, "test rows; by default a fifth, or the whole test file")
    reserved: int | None = option(
        None, "rows set aside to fit the preprocessing, which n does not count"
    )
    classes: list[str | int | float] | str | None = option(
        None,
        "the labels as a list, or `all` to declare that the file's labels are the task's known "
        "ones; by default those of the reserved rows",
    )
    header: bool | None = option(None, "whether the table has column names; by default detected")
    drop: list[str | int] = option([], "columns to leave out, by name or position")
    categorical: list[str | int] = option([], "columns to read as categories, whatever they hold")
    missing: list[str | int | float] = option([], "further values that stand for a missing one")
    decimal: str | None = option(None, "the decimal mark where it is ambiguous: point or comma")
    date_order: str | None = option(None, "how to read 01/02/03: dmy, mdy or ymd")
    encoding: str | None = option(None, "the text encoding; by default Unicode or Windows-1252")
    sheet: str | None = option(None, "the workbook's sheet; by default the one that has a table")
    rules: int | None = option(
        None, "the version of the rules that make features and classes; a stored run keeps its own"
    )

    def __post_init__(self) -> None:
        self._check_source()
        for key, least in (("train_size", 2), ("test_size", 1), ("reserved", 0)):
            if getattr(self, key) is not None:
                check_integer(f"data.{key}", getattr(self, key), at_least=least)
        if self.rules is not None and check_integer("data.rules", self.rules) > RULES:
            raise InputError(f"data.rules is {self.rules}, above {RULES}: upgrade itgen")
        self._check_reading()

    def _check_source(self) -> None:
        if self.path is None:
            if self.name is not None:
                check_choice("data.name", self.name, BUILT_IN)
            for key in _FILE_OPTIONS + OWN_DATA_OPTIONS * (self.name is not None):
                if getattr(self, key) not in (None, []):
                    raise InputError(
                        f"data.{key} applies to your own file: give data.path, or remove data.{key}"
                    )
        elif self.name is not None or self.root is not None:
            key = "name" if self.name is not None else "root"
            raise InputError(
                f"data.{key} is for a built-in set and data.path for your own file: "
                "set one of them to null"
            )

    def _check_reading(self) -> None:
        for key in ("target", "group", "text"):
            value = getattr(self, key)
            if isinstance(value, bool) or not isinstance(value, str | int | None):
                raise InputError(f"data.{key} must be a column's name or position; got {value!r}")
        for key in ("drop", "categorical", "missing"):
            if not isinstance(getattr(self, key), list | tuple):
                raise InputError(
                    f"data.{key} must be a list, such as [a, b]; got {getattr(self, key)!r}"
                )
        if self.classes not in (None, "all") and not (
            isinstance(self.classes, list | tuple)
            and len(self.classes) == len(set(map(str, self.classes))) >= 2
        ):
            raise InputError(
                "data.classes must be `all` or a list of two or more different labels; "
                f"got {self.classes!r}"
            )
        if not isinstance(self.header, bool | None):
            raise InputError(f"data.header must be true, false or null; got {self.header!r}")
        if self.decimal is not None:
            check_choice("data.decimal", self.decimal, ("point", "comma"))
        if self.date_order is not None:
            check_choice("data.date_order", self.date_order, ("dmy", "mdy", "ymd"))
        if self.encoding is not None:
            try:
                "a".encode(codecs.lookup(self.encoding).name)
            except (LookupError, TypeError, ValueError):
                raise InputError(
                    f"data.encoding must name a text encoding, such as utf-8 or cp1251; "
                    f"got {self.encoding!r}"
                ) from None
