"""What a model says of its origin, in the form that ONNX Runtime gives it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
