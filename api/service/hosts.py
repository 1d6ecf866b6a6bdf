"""Which host names mean this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether a host is loopback by its name alone, since a name's owner controls its DNS."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
