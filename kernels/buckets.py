"""Maps a call's token count to a tuned one, for sweeps, queries and the runtime alike."""

from collections.abc import Collection

LARGE_BUCKET = 32768
LARGEST_BUCKET = 131072


def round_up(token: int) -> int:
    """AITER's rule: the next power of two, and two catch-all buckets for very long prompts."""
    if token >= LARGEST_BUCKET:
        return LARGEST_BUCKET
    return min(1 << max(token - 1, 0).bit_length(), LARGE_BUCKET)


def rounded_bucket(token: int, tuned: Collection[int]) -> int | None:
    """The call's own bucket if it is tuned. Only the largest falls back to another."""
    bucket = round_up(token)
    if bucket == LARGEST_BUCKET and bucket not in tuned:
        bucket = LARGE_BUCKET
    return bucket if bucket in tuned else None


def nearest_bucket(token: int, tuned: Collection[int]) -> int | None:
    """vLLM's rule: the nearest tuned count, and the smaller one on a tie."""
    return min(sorted(tuned), key=lambda bucket: abs(bucket - token), default=None)
