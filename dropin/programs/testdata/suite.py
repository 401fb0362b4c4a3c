"""Runs rdma-core's tests, which are in ./tests, and writes each one's outcome to a file.

Usage: suite.py OUTCOMES [NAME...]
"""
import importlib
import json
import sys
import unittest
from collections.abc import Iterator


def names(suite: unittest.TestSuite) -> Iterator[str]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from names(test)
        else:
            yield test.id()


def main() -> None:
    out, chosen = sys.argv[1], sys.argv[2:]
    del sys.argv[1:]
    sys.path[:0] = [".", "tests"]
    importlib.import_module("args_parser").parser.parse_args()
    tests = importlib.import_module("tests")
    loader = unittest.defaultTestLoader
    suite = loader.loadTestsFromNames(chosen, tests) if chosen else loader.loadTestsFromModule(tests)

    outcomes = dict.fromkeys(names(suite), "pass")
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    outcomes |= {test.id(): f"skip: {why}" for test, why in result.skipped}
    outcomes |= {test.id(): f"fail: {why}" for test, why in result.failures + result.errors}
    assert result.testsRun == len(outcomes)
    with open(out, "w") as f:
        json.dump({name.removeprefix("tests."): outcome for name, outcome in outcomes.items()}, f)


main()
