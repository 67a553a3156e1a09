"""Tells rounding from a fault."""

from typing import Any

import torch

# Distances are in units of the usual distance of a token's vector from the others'.
# Vectors that have nothing to do with each other are about 1.4 apart.
MAX_TOLERANCE = 0.7


class MismatchError(RuntimeError):
    """A graph does not do what vLLM's own path does."""


def require_equal(name: str, found: Any, expected: torch.Tensor) -> None:
    found, expected = torch.as_tensor(found).cpu().double(), expected.cpu().double()
    # Loose enough for another order of summation, and too tight for another integer.
    if not torch.allclose(found, expected, rtol=0, atol=0.05, equal_nan=True):
        raise MismatchError(f"{name}: the graph gave {found}, and vLLM {expected}")


def distances(
    found: torch.Tensor,  # [num_tokens, width]
    expected: torch.Tensor,  # [num_tokens, width]
) -> torch.Tensor:  # [num_tokens]
    """All tokens of a real model share huge features, which would hide a fault."""
    found, expected = found.float(), expected.float()
    is_finite = expected.isfinite().all(dim=1)
    if not is_finite.any():  # vLLM's own path overflows on these made-up tokens.
        return torch.zeros(len(expected))
    usable = expected[is_finite]
    spread = (usable - usable.median(dim=0).values).norm(dim=1).median()
    unit = max(float(spread), 0.1 * float(usable.norm(dim=1).median()), 1e-30)
    gaps = (found - expected).norm(dim=1).nan_to_num(torch.inf) / unit
    return gaps.where(is_finite, 0)


def state_distance(
    found: torch.Tensor,  # [num_blocks, width]
    expected: torch.Tensor,  # [num_blocks, width]
) -> torch.Tensor:  # [1]
    """That of the worst block, as a share of its size. Most blocks are still empty."""
    found, expected = found.float(), expected.float()
    sizes = found.norm(dim=1).maximum(expected.norm(dim=1)).clamp(min=1e-30)
    gaps = ((found - expected).norm(dim=1) / sizes).nan_to_num(torch.inf)
    return gaps.where(expected.isfinite().all(dim=1), 0).amax(dim=0, keepdim=True)


def require_near(name: str, gaps: torch.Tensor, tolerance: float) -> None:
    """Rounding can send one token to another expert, so only a majority counts."""
    if len(gaps) > 1 and (gap := float(gaps.median())) > tolerance:
        raise MismatchError(
            f"{name}: the graph's are {gap:.2g} from vLLM's, where rounding explains "
            f"{tolerance:.2g}"
        )


def tolerance_for(is_float32: bool, noise: float) -> float:
    """`noise` is how far vLLM's own graphs are from its eager forward pass."""
    return min(max(3 * noise, 0.01 if is_float32 else 0.1), MAX_TOLERANCE)
