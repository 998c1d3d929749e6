"""The PyTorch modules and functions that the `torch.compile` backend is timed and tested on."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from fetch_models import import_timm
from torch import nn
from torch.nn import functional

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def with_statistics(network: nn.Module, *inputs: torch.Tensor) -> nn.Module:
    """Without real statistics a random network's activations vanish, and any answer agrees."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network.train()(*inputs)
    return network.eval()


def from_timm(name: str, side: int = 224, **options: Any) -> Case:
    network = import_timm().create_model(name, **options)
    return with_statistics(network, torch.randn(2, 3, side, side)), (torch.randn(1, 3, side, side),)


def from_transformers(
    kind: str, *inputs: torch.Tensor, head: str = "AutoModel", **options: Any
) -> Case:
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, head).from_config(config).eval(), inputs


def tokens(batch: int, length: int, words: int = 30000) -> torch.Tensor:
    return torch.randint(3, words, (batch, length))


def minilm() -> Case:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    mask = torch.arange(64) < torch.tensor([[64], [50], [33], [60]])
    return from_transformers("bert", tokens(4, 64), mask.long(), **sizes)


def normalise_image(image: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return ((image.float() / 255 - mean) / std).permute(2, 0, 1).contiguous()


def gated_block(
    x: torch.Tensor, gain: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    gate, value = functional.linear(functional.rms_norm(x, gain.shape, gain), up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * value, down)


def kernel_density(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return torch.exp(-0.5 * (points[:, None] - centres) ** 2).mean(1).log()


class Alternating(nn.Module):
    """`lgamma` has no converter, so our parts and PyTorch's take turns."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = torch.lgamma(functional.gelu(layer(x)).abs() + 2)
        return x


def _random(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-18": lambda: from_timm("resnet18"),
    "MobileNetV2": lambda: from_timm("mobilenetv2_100"),
    "MiniLM, 4×64": minilm,
    "ViT-B/16": lambda: from_transformers("vit", torch.randn(1, 3, 224, 224)),
    "GPT-2, 1×64": lambda: from_transformers("gpt2", tokens(1, 64), head="AutoModelForCausalLM"),
    "Normalise an image": lambda: (
        normalise_image,
        (
            torch.randint(0, 256, (1080, 1920, 3), dtype=torch.uint8),
            torch.rand(3),
            torch.rand(3) + 1,
        ),
    ),
    "A gated block": lambda: (
        gated_block,
        (*_random((128, 512), (512,), (2816, 512), (512, 1408)),),
    ),
    "Kernel density": lambda: (kernel_density, (*_random((4000,), (2000,)),)),
}
ALTERNATING: Callable[[], Case] = lambda: (Alternating().eval(), (torch.randn(256, 256),))  # noqa: E731
