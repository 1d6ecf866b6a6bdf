import pytest

from moetune.kernels.errors import InputError, MoetuneError
from moetune.tuner.pools import open_pool


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SECRET@host/a.csv",
        "https:/me:SECRET@host/a.csv",
        "https://me:a/SECRET@b@host/a.csv",
        "https://SECRET@host/a.csv",
    ],
)
def test_no_error_shows_the_credentials_of_a_url(url):
    placed = InputError(f"cannot read {url!r}", source=url)
    for text in (str(MoetuneError(url)), str(placed), placed.reason, placed.source):
        assert "SECRET" not in text
        assert "@host/a.csv" in text


def test_other_uses_of_an_at_sign_stay():
    text = "https://host/model@main is not in C:/me@home/a.csv"
    assert str(MoetuneError(text)) == text


def test_a_clusters_address_is_not_repeated_if_it_may_hold_a_password():
    with pytest.raises(InputError, match=r"^ray: must be HOST:PORT") as refusal:
        open_pool("me:SECRET@127.0.0.1:1")
    assert "SECRET" not in str(refusal.value)
