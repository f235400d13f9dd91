"""Residual networks (He et al., 2016). The default is ResNet-18."""

from typing import Literal

from gymnasium.spaces import Box
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from procgen_kit.api import InputError, Options, frames_to_float, image_model, register_model


class ResNetOptions(Options):
    channels: list[PositiveInt] = Field(default=[64, 128, 256, 512], min_length=1)
    """The width of each stage. Each after the first halves the height and width of the image."""
    blocks: list[PositiveInt] = [2, 2, 2, 2]
    """The residual blocks in each stage."""
    bottleneck: bool = False
    """Blocks of three layers with 4 times as many outputs. ResNet-50 has `[3, 4, 6, 3]` such."""
    stem_stride: Literal[1, 2, 4] = 4
    """4 is ImageNet's 7 by 7 convolution and pooling. 1 and 2 are a 3 by 3, for small images."""
    normalization: Literal["batch", "group"] = "batch"
    """`group` is over all channels of one sample, so acts the same in learning and in play."""

    @model_validator(mode="after")
    def _stages_agree(self) -> "ResNetOptions":
        if len(self.channels) != len(self.blocks):
            raise ValueError("channels and blocks should each have one number for each stage")
        return self


def _convolution(inputs: int, outputs: int, kernel: int, stride: int, norm: str) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(
        layer, nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(1, outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, options: ResNetOptions) -> None:
        super().__init__()
        plan = [(width, 3, stride), (width, 3, 1)]
        if options.bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        layers: list[nn.Module] = []
        self.outputs, norm = inputs, options.normalization
        for outputs, kernel, step in plan:
            layers += [_convolution(self.outputs, outputs, kernel, step, norm), nn.ReLU(True)]
            self.outputs = outputs
        self.change = nn.Sequential(*layers[:-1])
        is_same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if is_same else _convolution(inputs, self.outputs, 1, 1, norm)
        self.stride = stride

    def forward(self, images: Tensor) -> Tensor:
        # The same as a stride in the shortcut, whose gradient can crash torch's CPU kernel.
        skipping = images[:, :, :: self.stride, :: self.stride]
        total: Tensor = self.change(images) + self.shortcut(skipping)
        return total.relu_()


@register_model("resnet", ResNetOptions)
@image_model
class ResNet(nn.Module):
    """A ResNet. It ends in a mean over the image, so its weights suit any image size."""

    def __init__(self, observation_space: Box, options: ResNetOptions) -> None:
        super().__init__()
        if len(observation_space.shape or ()) != 3:
            raise InputError(f"a ResNet needs images, not {observation_space}. Try 'mlp'.")
        width, is_large = options.channels[0], options.stem_stride == 4
        kernel, stride = (7, 2) if is_large else (3, options.stem_stride)
        stem = _convolution(
            observation_space.shape[-1], width, kernel, stride, options.normalization
        )
        layers = [stem, nn.ReLU(True), nn.MaxPool2d(3, 2, 1) if is_large else nn.Identity()]
        for stage, (wider, count) in enumerate(zip(options.channels, options.blocks, strict=True)):
            for number in range(count):
                layers.append(
                    block := Block(width, wider, 2 if stage and not number else 1, options)
                )
                width = block.outputs
        self.layers = nn.Sequential(*layers)

    def forward(self, frames: Tensor) -> Tensor:
        features: Tensor = self.layers(frames_to_float(frames))
        return features.mean((2, 3))
