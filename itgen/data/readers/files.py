"""The user's file, as labelled rows."""

from pathlib import Path

from itgen.data.config import DataConfig
from itgen.data.readers.formats import file_format
from itgen.data.source import Source
from itgen.errors import InputError


def file_source(path: str, config: DataConfig) -> Source:
    main = Path(path).expanduser()
    arrays = file_format(main) == "npz"
    if config.test_path is not None:
        test = Path(config.test_path).expanduser()
        if (file_format(test) == "npz") != arrays:
            raise InputError("data.path and data.test_path must both be tables, or both npz files")
        if test.samefile(main):
            raise InputError(
                "data.test_path is the same file as data.path: remove it, and the test rows are "
                "drawn from the file"
            )
    if arrays:
        from itgen.data.readers.arrays import array_source

        return array_source(main, config)
    from itgen.data.readers.tables import table_source

    return table_source(main, config)
