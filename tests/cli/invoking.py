"""Running a command in the test's own process."""

from typer.testing import CliRunner

from ovenbird.cli.app import build_app


def invoke(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result
