import shlex

from click.testing import CliRunner

from edgeexport.cli import cli


def edgeexport(line, code=0):
    """Run what follows `edgeexport` on a command line."""
    result = CliRunner().invoke(cli, shlex.split(line, comments=True))
    assert result.exit_code == code, result.output
    return result
