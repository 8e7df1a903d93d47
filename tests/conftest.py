import gc
import os

# Tests run side by side and start processes of their own; one thread each is fastest.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The libraries hold a million objects, which every full collection would walk again.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["ITGEN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
