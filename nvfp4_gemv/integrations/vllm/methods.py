"""vLLM's quantisation methods for linear layers, heads and experts."""

from __future__ import annotations

from typing import Any

import torch

from ...core.formats import BLOCK, ceil_div
from ...core.swiglu import flattened
from . import environment, gating, internals, summary
from .expert_activation import is_interleaved, moe_activation
from .operators import linear_op, moe_op
from .parameters import COMPRESSED, MODELOPT, Dialect, PackedWeight, alternate_rows


@internals.loads_sharded_parameters
class Nvfp4GemvLinear(internals.LinearMethodBase):
    def __init__(self, name: str, dialect: Dialect, may_have_input_scale: bool) -> None:
        self.weight = PackedWeight(name, dialect, environment.activations())
        self.may_have_input_scale = may_have_input_scale
        # An adapter adds to the gate and the value before they are multiplied.
        self.may_gate = not internals.engine_has_lora()
        self.gated = False
        summary.note(self, name)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *unused: object,
        weight_loader: Any,
        **others: object,
    ) -> None:
        parts, k = list(output_partition_sizes), input_size_per_partition
        layer.logical_widths = parts
        layer.input_size_per_partition, layer.output_size_per_partition = k, sum(parts)
        scalars = (len(parts),)
        self.weight.create(layer, (), parts, k, scalars, weight_loader, self.may_have_input_scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        parts = self.weight.parts
        if self.may_gate and not self.gated and parts == [parts[0]] * 2:
            self.gated = gating.take_over_gating(layer)
        if self.gated and layer.bias is not None:
            alternate_rows(layer.bias.data[:, None])
        self.weight.prepare(layer, alternate=self.gated)
        if self.weight.dialect is COMPRESSED:
            # As vLLM's own method does: models read the device and dtype of `weight`.
            internals.move_parameter(layer, COMPRESSED.codes, "weight")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # Outside a forward pass come the head, and latent attention reading a weight back through
        # an identity matrix. Both stay exact.
        activations = self.weight.activations if internals.is_in_forward_pass() else None
        result: torch.Tensor = linear_op(
            x, *self.weight.operands(layer), bias, activations, self.gated
        )
        return result


class Nvfp4GemvExperts(internals.FusedMoEMethodBase):
    dialect = COMPRESSED

    def __init__(self, name: str, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.activations = environment.activations()
        self.activation = flattened(moe_activation(moe_config))
        self.up = PackedWeight(name, self.dialect, self.activations, "w13_")
        self.down = PackedWeight(name, self.dialect, self.activations, "w2_")
        summary.note(self, name)

    def maybe_roundup_sizes(self, *arguments: Any) -> tuple[int, int]:
        """Where an even cut would split a block, ranks take whole ones and the last is padded."""
        hidden, inner = super().maybe_roundup_sizes(*arguments)
        self.moe.tp_shard_with_padding = inner % BLOCK != 0
        if (self.moe.has_bias and inner % BLOCK) or (
            is_interleaved(self.moe) and self.moe.tp_size > 1
        ):
            raise ValueError(
                f"{self.up.layer_name}: over {self.moe.tp_size} ranks, vLLM would cut the experts' "
                "biases or interleaved rows at the wrong places. Pass --enable-expert-parallel"
            )
        return hidden, ceil_div(inner, BLOCK) * BLOCK

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *unused: object,
        weight_loader: Any,
        **others: object,
    ) -> None:
        experts, inner = (num_experts,), intermediate_size_per_partition
        parts = [inner] * self.moe.w13_num_shards
        self.up.create(layer, experts, parts, hidden_size, (*experts, len(parts)), weight_loader)
        self.down.create(layer, experts, [hidden_size], inner, experts, weight_loader)
        if self.moe.has_bias:
            for weight in (self.up, self.down):
                weight.create_bias(layer, params_dtype, weight_loader)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That configures vLLM's own kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        alternate = len(self.up.parts) == 2 and not is_interleaved(self.moe)
        self.up.prepare(layer, alternate, calibrated=not internals.scales_each_token(self.moe))
        self.down.prepare(layer, alternate=False)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> torch.Tensor:
        """This rank's share of the sum. vLLM runs the shared experts, and adds the ranks up."""
        if layer.expert_map is not None:  # -1 is another rank's expert there, and padding here
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        weights = (*self.up.operands(layer), *self.down.operands(layer))
        biases = self.up.bias(layer), self.down.bias(layer)
        result: torch.Tensor = moe_op(
            x, topk_ids, topk_weights, *weights, *biases, self.activations, *self.activation
        )
        return result


class Nvfp4GemvModelOptExperts(Nvfp4GemvExperts):
    """vLLM's loader knows the dialect by "ModelOpt" in the name of this class."""

    dialect = MODELOPT

    def uses_weight_scale_2_pattern(self) -> bool:
        return True
