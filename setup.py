"""Builds the native launcher, if there is a C compiler. All else is in pyproject.toml."""

import sysconfig
import tempfile

from setuptools import Extension, setup

native = Extension(
    "gemmery.runtime._native", ["src/gemmery/runtime/_native.c"], optional=True, py_limited_api=True
)
# A build folder that lasted would keep modules that have since been deleted, and install them.
with tempfile.TemporaryDirectory() as folder:
    options = {"build": {"build_base": folder}}
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # such a Python has no stable ABI
        setup(options=options)
    else:
        setup(ext_modules=[native], options=options | {"bdist_wheel": {"py_limited_api": "cp311"}})
