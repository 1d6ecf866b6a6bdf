"""What the kernels and their spaces need to know of a GPU."""

from dataclasses import dataclass

KIB = 1024
SHARED_BYTES = {"sm_80": 163 * KIB, "sm_90": 227 * KIB, "sm_100": 227 * KIB, "gfx950": 160 * KIB}


@dataclass(frozen=True)
class Chip:
    """`arch` is `sm_90`, `gfx950` and so on, or `cpu` under Triton's interpreter."""

    arch: str
    cu_num: int

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def hopper(self) -> bool:
        """Hopper or later: TMA, overlapped launches and packed bf16 arithmetic."""
        return self.arch.startswith("sm_") and int(self.arch.removeprefix("sm_")) >= 90

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES.get(self.arch, (64 if self.amd else 99) * KIB)
