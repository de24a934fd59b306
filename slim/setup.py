"""The package is the folder above, whole: its generator's source is part of the cache's key."""

from setuptools import find_packages, setup

setup(
    package_dir={"convsmith": ".."},
    packages=["convsmith", *(f"convsmith.{name}" for name in find_packages(".."))],
    package_data={"": ["py.typed", "*.json", "native/*"]},
    include_package_data=False,
)
