"""Lines for the user, which either door passes on in its own way."""

from moetune.tuner.sources import Notice


def once_each(notice: Notice) -> Notice:
    """A source is asked for its shapes again for each backend that `auto` considers."""
    said: set[str] = set()

    def say(text: str) -> None:
        if text not in said:
            said.add(text)
            notice(text)

    return say
