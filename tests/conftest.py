import pytest


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the stress and fuzz tests at full length")
    parser.addoption("--one-core", action="store_true", help="keep all the processes of a live test on one core")
    parser.addoption("--tsan-shim", metavar="LIBRARY", help="the shim, built with ThreadSanitizer")


@pytest.fixture
def is_long(request):
    return request.config.getoption("--long")


@pytest.fixture
def hosts(fabric):
    return fabric.add_host("a"), fabric.add_host("b")
