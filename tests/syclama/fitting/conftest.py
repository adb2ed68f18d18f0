"""A fixture for files that have real models' shapes and no data."""

from functools import cache

import pytest

from tests.support.full_shapes import write_sparse


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return cache(lambda name: write_sparse(name, folder / f"{name.replace(':', '-')}.gguf"))
