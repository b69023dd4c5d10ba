"""Stamps a build with its commit, for each run's manifest. All else is in setup.cfg."""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCommit(build_py):
    def run(self) -> None:
        super().run()
        # An editable install asks git each time.
        if not self.editable_mode:
            commit = runpy.run_path(str(Path("toolkit/rankshift/preflight/commit.py").resolve()))
            stamp = Path(self.build_lib, "rankshift", commit["STAMP"])
            stamp.write_text(commit["commit_of_checkout"]())


setup(cmdclass={"build_py": BuildWithCommit})
