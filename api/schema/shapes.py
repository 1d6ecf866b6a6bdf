"""Shapes and candidates as JSON, on which the other views build."""

from dataclasses import fields
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import Self

from moetune import db
from moetune.kernels.candidates import Candidate, ParamValue
from moetune.kernels.shapes import SHAPE_KINDS, Shape, shape_of


class View(BaseModel):
    """A result whose fields can be read as attributes, or by name as in the JSON."""

    def __getitem__(self, name: str) -> Any:
        return dict(self)[name]


class ShapeView(View):
    """A shape's columns, on the device that it is tuned for. Its kind adds the other columns."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    kind: str = Field(examples=["moe", "router"])
    token: int = Field(examples=[16])
    model_dim: int = Field(examples=[7168])
    expert: int = Field(examples=[257])
    topk: int = Field(examples=[9])
    quant: str | None = Field(description="The quantisation that the columns spell.")
    backend: str = Field(examples=["triton"])
    device: str = Field(description="The architecture.", examples=["sm_90"])
    cu_num: int = Field(examples=[132])
    device_name: str = Field(description="Empty for an import.")
    software: str = Field(description="What compiled the kernels. Empty for an import.")

    @property
    def shape(self) -> Shape:
        return shape_in(self)

    @classmethod
    def of(cls, shape: Shape, target: db.Target, *records: object, **given: Any) -> Self:
        """The view of a shape. A field that is not `given` is read from the `records`."""
        values = {
            name: getattr(record, name)
            for record in records
            for name in cls.model_fields
            if hasattr(record, name)
        }
        values.update(
            shape.columns(),
            kind=shape.kind,
            quant=getattr(shape, "quant", None),
            backend=target.backend,
            device=target.device.arch,
            cu_num=target.device.cu_num,
            device_name=target.device.name,
            software=target.device.software,
        )
        return cls(**values | given)


class CandidateColumns(BaseModel):
    kernelName1: str
    kernelName2: str
    block_m: int
    ksplit: int
    use_non_temporal_load: bool
    params: dict[str, ParamValue]

    @property
    def candidate(self) -> Candidate:
        return Candidate.from_columns(dict(self))


def as_json(view: BaseModel) -> dict[str, Any]:
    return view.model_dump(mode="json", exclude_unset=True)


def shape_in(view: BaseModel) -> Shape:
    """The shape whose kind and columns a view holds."""
    given = dict(view)
    names = (field.name for field in fields(SHAPE_KINDS[given["kind"]]))
    return shape_of(given["kind"], {name: given[name] for name in names if name in given})
