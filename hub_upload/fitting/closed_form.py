"""Latent attention that is close to a grouped-query layer, in closed form: where the descent starts.

- Rotary pairs are complex numbers, so RoPE commutes with mixing the key heads. Each pair of the one rotary key takes
  the mix of the source's pairs that gains most from turning at its frequency.
- What is left of the keys stops turning. It shares the latent with the values, by a PCA that weighs each channel by its
  effect on the output.
- The queries are a regression: they give the source's scores from those keys, where the source attends.
- The latent's first channel is large and nearly constant. That makes the latent's norm nearly linear, and stands in
  for biases.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.hub_upload.fitting.attend import as_channels, as_pairs, attention_weights, turns
from mla_moe.hub_upload.fitting.latent import LatentAttention
from mla_moe.hub_upload.fitting.regression import least_squares, square_roots
from mla_moe.hub_upload.fitting.teacher import TeacherLayer

_QUERIES_OF_ROW, _KEYS_OF_QUERY = 64, 32
# Keys are sampled from a flatter distribution than the source's, so that those which it ignores stay ignored.
_TEMPERATURE = 1.7
_CONSTANT = 4.0  # the first channel, as a multiple of the length of the others
_TINY = 1e-20


class ClosedForm:
    """`x` is a sample of attention's inputs, `covariance` their uncentred one, and `rows` a few whole rows of them.

    A "map" is a projection as [hidden, heads, width].
    """

    def __init__(self, layer: TeacherLayer, x: Tensor, covariance: Tensor, rows: Sequence[Tensor]) -> None:
        self.layer, self.covariance, self.rows, self.mean = layer, covariance, rows, x.mean(0)
        self.one = least_squares(x.T @ x / len(x), self.mean, 1e-5)  # x @ one is nearly 1
        query, self.key, self.value = (self._linear_map(name, x) for name in "qkv")
        self.query = query * layer.score_scale
        heads, self.groups = query.shape[1], self.key.shape[1]
        self.group = torch.arange(heads, device=x.device) // (heads // self.groups)
        output = layer.output_projection.view(query.shape)
        self.value_metric = torch.einsum("xhi,xhj->hij", output, output)
        # What an error in each head's scores costs.
        self.importance = (self.value_metric * self._covariances(self._centred(self.value))[self.group]).sum((1, 2))

    def attention(self, rank: int, frequencies: Tensor) -> LatentAttention:
        rotary_key, rest = self._rotary_key(self._gains(frequencies))
        key = self._centred(rest)
        query, rotary_query = self._queries(key, rotary_key, frequencies)
        latent, up, gain = self._latent(query, key, rank)
        maps = (each.flatten(1).T for each in (query, rotary_query, as_channels(rotary_key), latent))
        weights = *maps, *up, self.layer.output_projection, gain
        return LatentAttention(*(weight.contiguous() for weight in weights))

    def _linear_map(self, name: str, x: Tensor) -> Tensor:
        """With the projection's bias along `one`, and its norm as a fixed scale."""
        weights = self.layer.weights
        weight = weights[f"self_attn.{name}_proj.weight"].float().T
        if (bias := weights.get(f"self_attn.{name}_proj.bias")) is not None:
            weight = weight + self.one[:, None] * bias
        if f"self_attn.{name}_norm.weight" in weights:
            plain = x @ weight
            weight = weight * (plain * self.layer.projected(name, x)).sum(0) / (plain.square().sum(0) + _TINY)
        return self.layer.in_heads(name, weight)

    def _covariances(self, maps: Tensor) -> Tensor:  # [heads, width, width]
        return torch.einsum("xhi,xhj->hij", maps, torch.tensordot(self.covariance, maps, 1))

    def _centred(self, maps: Tensor) -> Tensor:
        return maps - self.one[:, None, None] * torch.tensordot(self.mean, maps, 1)

    def _by_group(self, per_head: Tensor) -> Tensor:
        return per_head.unflatten(0, (self.groups, -1)).sum(1)

    def _sampled_attention(self, x: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Some positions of a row, and the source's weights there: [heads, positions, keys]."""
        positions = torch.arange(len(x), device=x.device)[:: max(1, len(x) // _QUERIES_OF_ROW)]
        query, key, _ = (heads.transpose(0, 1) for heads in self.layer.heads(x))
        return positions, attention_weights(query[:, positions] / temperature, key, positions).float()

    def _gains(self, frequencies: Tensor) -> Tensor:
        """[our pairs, the source's]: how much less error a pair leaves if it turns at our frequency than if at none."""
        lags = torch.arange(max(map(len, self.rows)), device=frequencies.device)
        usage = frequencies.new_zeros(len(self.group), len(lags))
        for x in self.rows:
            positions, weights = self._sampled_attention(x, 1.0)
            weights[..., 0] = 0  # the attention sink is found by its content, at any distance
            lag = (positions[:, None] - lags[: len(x)]).clamp(min=0)
            usage.index_add_(1, lag.flatten(), (weights * (1 - weights)).flatten(1))
        slips = turns(lags, (self.layer.frequencies - F.pad(frequencies, (0, 1))[:, None]).flatten())
        usage = F.normalize(usage, 1).to(slips.dtype)
        kept = (usage @ slips).abs().square().view(len(usage), len(frequencies) + 1, -1)
        energy = self._covariances(self.query).diagonal(dim1=1, dim2=2).unflatten(1, (-1, 2)).sum(2)
        gains = (self.importance[:, None] * energy)[:, None] * (kept[:, :-1] - kept[:, -1:])
        return self._by_group(gains).clamp(min=0).transpose(0, 1).flatten(1)

    def _rotary_key(self, gains: Tensor) -> tuple[Tensor, Tensor]:
        """Our pairs, [hidden, pairs], chosen greedily, and the map of what they leave of the source's keys."""
        keys, gains = as_pairs(self.key).flatten(1), gains / (gains.max() + _TINY)
        residual = keys.mH @ self.covariance.to(keys.dtype) @ keys
        least = 1e-6 * residual.diagonal().real.mean() + _TINY
        pairs, waiting = keys.new_zeros(len(keys), len(gains)), list(range(len(gains)))
        while waiting:
            waiting.remove(pair := waiting[int((gains[waiting] @ residual.diagonal().real).argmax())])
            roots = (gains[pair] + 1e-6).sqrt()
            mix = F.normalize(roots * torch.linalg.eigh(roots[:, None] * residual * roots)[1][:, -1], dim=0)
            mix = mix / ((mix.conj() @ residual @ mix).real.clamp(min=0) + least).sqrt()
            products = mix.conj() @ residual
            shares = products * (gains[pair] > 0)
            pairs[:, pair] = keys @ mix
            keys = keys - pairs[:, pair, None] * shares
            residual = residual - products.conj()[:, None] * shares - shares.conj()[:, None] * (products - shares)
        return pairs, as_channels(keys).view(self.key.shape)

    def _queries(self, key: Tensor, rotary_key: Tensor, frequencies: Tensor) -> Sequence[Tensor]:
        """Regress the source's keys on ours, each as a query sees it. Softmax ignores their mean for that query."""
        group, products = self.group[:, None, None], key.new_zeros(())
        for x in self.rows:
            positions, weights = self._sampled_attention(x, _TEMPERATURE)
            seen = weights.flatten(0, 1).multinomial(_KEYS_OF_QUERY, True).unflatten(0, weights.shape[:2])
            lag, back = positions[:, None] - seen, -torch.arange(len(x), device=x.device)
            wanted = as_pairs(self.layer.in_heads("k", self.layer.projected("k", x)))
            columns = (
                torch.tensordot(x, key, 1)[seen, group],
                as_channels(as_pairs(x @ as_channels(rotary_key))[seen] * turns(back, frequencies)[lag]),
                as_channels(wanted[seen, group] * turns(back, self.layer.frequencies)[lag]),
            )
            samples = torch.cat(columns, -1)
            samples = (samples - samples.mean(2, keepdim=True)).flatten(1, 2)
            products = products + samples.mT @ samples
        width = key.shape[2]
        ours, with_wanted = products[:, :-width].tensor_split([-width], 2)
        variances = ours.diagonal(dim1=1, dim2=2)
        ridge = torch.diag_embed(3e-3 * variances + 1e-7 * variances.mean() + _TINY)
        query = torch.einsum("hij,xhj->xhi", torch.linalg.solve(ours + ridge, with_wanted), self.query)
        return query.tensor_split([width], 2)

    def _latent(self, query: Tensor, key: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        """The latent's map, the up-projections of keys and of values, and the norm's gain."""
        metrics = self.importance[:, None, None] * self._covariances(query), self.value_metric
        maps, covariance = torch.cat([key, self._centred(self.value)], 1), self.covariance
        roots = square_roots(torch.cat([*map(self._by_group, metrics)]), 1e-3)
        weighted = torch.einsum("xgi,gij->xgj", maps, roots).flatten(1)
        components = torch.linalg.eigh((weighted.T @ covariance @ weighted).double())
        variances, vectors = (each.flip(-1)[..., : rank - 1].float() for each in components)
        # Half of each channel's scale goes to either side of the norm, which suits one learning rate for each matrix.
        shares = (variances / (variances[0] + _TINY)).clamp(min=1e-6)
        latent = weighted @ vectors / (variances[0] + _TINY).sqrt() / shares**0.25
        up = least_squares(latent.T @ covariance @ latent, latent.T @ covariance @ maps.flatten(1), 1e-6)
        biases = torch.tensordot(self.mean, torch.cat([torch.zeros_like(key), self.value], 1), 1)
        up = torch.cat([biases.view(1, -1), up]).T.unflatten(0, (2, self.groups, -1))[:, self.group].flatten(1, 2)
        constant = _CONSTANT * shares.sqrt().sum().sqrt()
        gain = (constant * ((1 + _CONSTANT**-2) / rank) ** 0.5).repeat(rank)
        gain[0] /= constant
        latent = torch.cat([constant * self.one[:, None], latent], 1)
        spare = 0, rank - latent.shape[1]  # where the rank is more than the source's keys and values
        return F.pad(latent, spare), F.pad(up, spare), gain
