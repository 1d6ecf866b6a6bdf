"""The ways in: the command line, HTTP, the web page and the Python client."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("moetune")
    except metadata.PackageNotFoundError:  # Run from a checkout, through PYTHONPATH.
        return "0+uninstalled"
