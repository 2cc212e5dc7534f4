"""The GDPM's denoiser, which all scales share, and the GRU that conditions it on earlier steps of the horizon.

Tensors here are (feature, series) or (feature, time, series), in float32: with narrow layers and many series, this
layout vectorises far better than a feature-last one.
"""

from collections import deque
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.layers import encode_positions, masked_mean
from basicts_ext.models.msstdt import diffusion
from basicts_ext.models.msstdt.config import MSSTDTConfig
from basicts_ext.utils.cuda_graph import CudaGraphCache

_INVERSION_STEP_COUNT = 16


def apply_linear(layer: nn.Linear, columns: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `layer` to `columns` (feature, series). If given, `bias` replaces the layer's own."""
    return (layer.weight @ columns).add_(layer.bias.unsqueeze(1) if bias is None else bias)


class ColumnGRU(nn.GRUCell):
    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:  # type: ignore[override]
        """The same step as `nn.GRUCell`, on (feature, series)."""
        if inputs.is_cuda:  # torch's CUDA implementation is one fused kernel
            return super().forward(inputs.T, state.T).T
        gate_width = 2 * self.hidden_size
        input_terms = (self.weight_ih @ inputs).add_(self.bias_ih.unsqueeze(1)).split(gate_width)
        state_terms = (self.weight_hh @ state).add_(self.bias_hh.unsqueeze(1)).split(gate_width)
        reset, update = (input_terms[0] + state_terms[0]).sigmoid_().chunk(2)
        # tanh(x) = 2 sigmoid(2x) - 1, and a CPU's sigmoid is several times faster.
        candidate = torch.addcmul(input_terms[1], reset, state_terms[1]).mul_(2).sigmoid_().mul(2).sub_(1)
        return candidate.lerp(state, update)


class Denoiser(nn.Module):
    """Models a scale's standardised residuals, or its values, each step given the earlier ones and the context."""

    def __init__(self, config: MSSTDTConfig) -> None:
        super().__init__()
        self.config = config
        width, channel_count = config.denoiser_width, config.num_channels
        self.gru = ColumnGRU(channel_count, width)
        self.condition = nn.Linear(config.context_width, 2 * width)
        self.step = nn.Linear(16, width)  # embeds the diffusion step
        self.scale = nn.Parameter(torch.zeros(config.scale_count, width))  # one embedding for each scale
        self.from_state, self.from_latent = (
            nn.Linear(width, width, bias=False),
            nn.Linear(channel_count, width, bias=False),
        )
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, channel_count)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        # A list, because reading a buffer would synchronise the GPU.
        self.anchors = diffusion.compute_anchors(config.share_ratios[: config.scale_count], config.diffusion_steps)
        self.cuda_graphs: CudaGraphCache[Tensor] = CudaGraphCache()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.anchors)

    def set_extra_state(self, state: Tensor) -> None:
        self.anchors = state.tolist()

    def _compute_schedule(self, scale: int, device: torch.device | None = None) -> tuple[Tensor, int]:
        return diffusion.compute_angles(self.config.diffusion_steps, self.anchors[scale], device), self.anchors[scale]

    def _embed_steps(self, scale: int) -> Tensor:
        """Return the embeddings (diffusion step, width) for `scale`."""
        steps = torch.linspace(0, 8, self.config.diffusion_steps + 1, device=self.scale.device)
        return self.step(encode_positions(steps, 16)) + self.scale[scale]

    def _project_context(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Map (series, context_width) to the GRU's initial state and the context term, each (width, series)."""
        state, context_term = apply_linear(self.condition, context.T).chunk(2)
        return state.tanh(), context_term

    def _predict_velocity(self, latent: Tensor, condition: Tensor) -> Tensor:
        return apply_linear(
            self.output, apply_linear(self.hidden, apply_linear(self.from_latent, latent, condition).relu_()).relu_()
        )

    def _encode_known_paths(self, residuals: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the GRU's state before each step of `residuals`, and the context term, each (width, time x series)."""
        state, context_term = self._project_context(context)
        states = [state]
        for residual in residuals[:-1]:
            states.append(self.gru(residual, states[-1]))
        return torch.cat(states, 1), context_term.repeat(1, len(states))

    def compute_loss(self, residuals: Tensor, target_mask: Tensor, context: Tensor, scale: int) -> Tensor:
        """Return the velocity MSE above the anchor. `residuals` and `target_mask` are (time, channel, series)."""
        states, context_term = self._encode_known_paths(residuals, context)
        clean, target_mask = residuals.transpose(0, 1).flatten(1), target_mask.transpose(0, 1).flatten(1)
        schedule, anchor = self._compute_schedule(scale, clean.device)
        steps = torch.randint(anchor + 1, len(schedule), clean.shape[1:], device=clean.device)
        latent, target = diffusion.add_noise(clean, torch.randn_like(clean), schedule[steps])
        # F.embedding, because the backward pass of index_select is nondeterministic on a GPU.
        bias = context_term + F.embedding(steps, self._embed_steps(scale)).T
        condition = apply_linear(self.from_state, states, bias)
        return masked_mean((self._predict_velocity(latent, condition) - target).square(), target_mask)

    def invert(self, residuals: Tensor, context: Tensor) -> Tensor:
        """Return the noise from which the finest scale would sample `residuals`, both (time, channel, series)."""
        condition = apply_linear(self.from_state, *self._encode_known_paths(residuals, context))
        angles, anchor = self._compute_schedule(0)
        schedule, step_embeddings = angles.tolist(), self._embed_steps(0).unsqueeze(2)
        # The denoiser is not trained at the anchor itself, so the solver starts one step above it.
        steps = sorted({anchor + 1, *diffusion.select_fast_steps(schedule, anchor, _INVERSION_STEP_COUNT)[:-1]})
        noise = diffusion.sample_fast(
            lambda latent, step: self._predict_velocity(latent, condition + step_embeddings[step]),
            residuals.transpose(0, 1).flatten(1),
            schedule,
            steps,
        )
        return noise.unflatten(1, (len(residuals), -1)).transpose(0, 1)

    @torch.no_grad()
    def sample(self, noise: Tensor, context: Tensor, scale: int, trace: list[Tensor] | None = None) -> Tensor:
        """Sample residuals (time, channel, path) autoregressively from `noise` (draw, time, channel, path).

        The path axis is sample x series. One draw selects the fast sampler, and one draw per diffusion step selects
        DDPM. With DDPM, each time step's latents are appended to `trace`, from the anchor up.
        """
        if noise.is_cuda and len(noise) == 1 and not self.training:
            state = self.anchors[scale], self.config.sampling_steps
            return self.cuda_graphs.call(self._sample, noise, context, scale, None, state=state).clone()
        return self._sample(noise, context, scale, trace)

    def _sample(self, noise: Tensor, context: Tensor, scale: int, trace: list[Tensor] | None) -> Tensor:
        angles, anchor = self._compute_schedule(scale)
        schedule, step_embeddings = angles.tolist(), self._embed_steps(scale).unsqueeze(2).unbind()
        steps = diffusion.select_fast_steps(schedule, anchor, self.config.sampling_steps)
        state, context_term = (
            part.repeat(1, noise.shape[-1] // len(context)) for part in self._project_context(context)
        )

        def predict_velocity(condition: Tensor, latent: Tensor, step: int) -> Tensor:
            return self._predict_velocity(latent, condition + step_embeddings[step])

        residuals: list[Tensor] = []
        for step_noise in noise.unbind(1):
            if residuals:
                state = self.gru(residuals[-1], state)
            conditioned = partial(predict_velocity, apply_linear(self.from_state, state, context_term))
            if len(step_noise) == 1:
                residuals.append(diffusion.sample_fast(conditioned, step_noise[0], schedule, steps))
                continue
            latents = deque(
                diffusion.generate_ddpm_latents(conditioned, step_noise, schedule, anchor), 1 if trace is None else None
            )
            residuals.append(latents[-1])
            if trace is not None:
                trace.append(torch.stack(list(reversed(latents))))
        return torch.stack(residuals)
