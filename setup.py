"""What `pyproject.toml` cannot say: `tunedb.pth` goes beside the packages, in an editable install too."""

from distutils.command.install_data import install_data

from setuptools import setup


class BesideThePackages(install_data):
    def finalize_options(self):
        self.set_undefined_options("install", ("install_lib", "install_dir"))
        super().finalize_options()


setup(data_files=[("", ["tunedb/startup/tunedb.pth"])], cmdclass={"install_data": BesideThePackages})
