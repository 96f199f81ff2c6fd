"""Adds `--ranvier` to pytest. It stands outside the package, whose import would load torch."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ranvier").addoption(
        "--ranvier", action="store_true", help="fail each test that makes a shape mistake"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranvier_ignore(*rules): under --ranvier, silence these rules, or with none do not watch",
    )
    if config.getoption("ranvier"):
        from ranvier.pytest_plugin import Plugin

        config.pluginmanager.register(Plugin())
