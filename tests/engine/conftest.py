from tests.cli.conftest import command, x  # noqa: F401
