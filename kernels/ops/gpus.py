"""Reads a GPU's architecture, such as `sm_90` or `gfx950`, from torch."""

import torch


def architecture(index: int | None = 0) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm_{properties.major}{properties.minor}"
