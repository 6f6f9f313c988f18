import functools

import pytest

from tests.support.commands import tokenmill


@pytest.fixture(scope="session")
def package_of(tmp_path_factory):
    """Packages a folder with these flags. Tests that change a package copy it."""

    @functools.cache
    def make(model, *flags):
        output = tmp_path_factory.mktemp("package")
        tokenmill("package", model, "-o", output, "--threads", 1, *flags)
        return output

    return make
