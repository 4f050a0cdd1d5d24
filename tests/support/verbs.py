"""The command line, run in this process."""

import json

import pytest
from typer.testing import CliRunner

from surefoot_api.cli import app


def cli(*arguments, code=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def as_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout, parse_constant=pytest.fail)
