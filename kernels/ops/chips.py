"""What the kernels and their spaces need to know of a GPU."""

from dataclasses import dataclass

KIB = 1024
SHARED_BYTES = {"sm_80": 163 * KIB, "sm_90": 227 * KIB, "sm_100": 227 * KIB, "gfx950": 160 * KIB}


@dataclass(frozen=True)
class Chip:
    """A GPU. `arch` is `sm_90`, `gfx950` and so on, or `cpu` under Triton's interpreter."""

    arch: str
    cu_num: int

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def hopper(self) -> bool:
        """Whether it is the architecture on which the starts and the cost model were measured."""
        return self.arch == "sm_90"

    @property
    def has_wgmma(self) -> bool:
        """Whether it has warpgroup MMAs, which later chips replace with other instructions."""
        return self.arch == "sm_90"

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start while the one before it runs."""
        return self._compute_capability >= 90

    @property
    def has_tma(self) -> bool:
        return self._compute_capability >= 90

    @property
    def has_packed_bf16(self) -> bool:
        """Whether it adds, multiplies and converts bf16 values in pairs."""
        return self._compute_capability >= 90

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES.get(self.arch, (64 if self.amd else 99) * KIB)

    @property
    def _compute_capability(self) -> int:
        return int(self.arch.removeprefix("sm_")) if self.nvidia else 0
