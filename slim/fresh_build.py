"""A build step for both distributions."""

import shutil
from pathlib import Path

from setuptools.command.build_py import build_py


class FreshBuild(build_py):
    """setuptools keeps earlier builds' files, and would install those since deleted too."""

    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, "convsmith"), ignore_errors=True)
        super().run()
