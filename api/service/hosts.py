"""Which host names mean this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """By the name alone: what DNS says of a name is up to whoever owns it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
