"""The linear algebra that the fit's closed forms share."""

import torch
from torch import Tensor

from mla_moe.modeling.kernels.matmul import matmul

CHUNK = 4096  # tokens


def mean_products(x: Tensor, y: Tensor) -> Tensor:
    """The mean over tokens of the outer products, summed in fp32."""
    pairs = zip(x.split(CHUNK), y.split(CHUNK), strict=True)
    return sum((matmul(a.T, b.T.to(a.dtype)).float() for a, b in pairs), x.new_zeros(()).float()) / len(x)


def least_squares(covariance: Tensor, products: Tensor, damping: float) -> Tensor:
    """[inputs, outputs], from the inputs' uncentred covariance and their mean products with the outputs."""
    ridge = (damping * covariance.diagonal().mean() + 1e-20) * torch.eye(len(covariance), device=covariance.device)
    return torch.linalg.solve((covariance + ridge).double(), products.double()).float()


def square_roots(covariances: Tensor, damping: float) -> Tensor:
    values, vectors = torch.linalg.eigh(covariances)
    values = values.clamp(min=0) + damping * values.mean(-1, keepdim=True)
    return (vectors * values.sqrt()[..., None, :]) @ vectors.mT
