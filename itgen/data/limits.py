"""The largest inputs that are read. Each is checked before the work that it would blow up."""

from itgen.errors import InputError

FILE_BYTES = 8 * 2**30  # on disk, and again unpacked
COLUMNS = 20_000
CLASSES = 1_000
CATEGORIES = 10_000  # distinct values of one column, among the reserved rows
FEATURES = 50_000
VALUES = 2_000_000_000  # rows × columns as read, and rows × features as encoded
VALUES_IN_MEMORY = 2**25  # an npy file with more stays on disk, and has no limit


def check_limit(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise InputError(f"{what}: {count:,}, above the limit of {limit:,}. {fix}")
