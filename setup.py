"""What `pyproject.toml` cannot say: `tunedb.pth` goes beside the packages, in an editable install too."""

from distutils.command.install_data import install_data  # setuptools provides it

from setuptools import Distribution, setup


class BesideThePackages(install_data):
    def finalize_options(self):
        self.set_undefined_options("install", ("install_lib", "install_dir"))
        super().finalize_options()


class WithData(Distribution):
    has_data = Distribution.has_data_files  # the name by which an editable install asks


setup(
    distclass=WithData, data_files=[("", ["tunedb/startup/tunedb.pth"])], cmdclass={"install_data": BesideThePackages}
)
