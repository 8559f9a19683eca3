"""The benchmarks run too long for the test suite, so this only checks that they match the product's names."""

import importlib
import pkgutil

import benchmarks

OPTIONAL_MODULES = {"benchmarks.federation.flower"}  # It runs in a separate environment that has Flower.


def test_each_benchmark_module_imports():
    names = {module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")}
    assert names > OPTIONAL_MODULES
    for name in sorted(names - OPTIONAL_MODULES):
        importlib.import_module(name)
