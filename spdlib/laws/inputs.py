"""Laws on what a head takes and returns: shapes, layouts, masks and symmetries."""

import copy
import itertools

import torch
from torch.nn.utils import parameters_to_vector

from spdlib.functional.triangle import symmetric_matrix, triangle_size, upper_triangle
from spdlib.heads import Head, create_head
from spdlib.laws.tools import (
    TAKES_NO_WEIGHTS,
    WIDTH,
    Law,
    features,
    output_and_gradient,
    relative_error,
    require,
    require_close,
    variants,
    with_fixed_draws,
)

_NEEDS_A_GRID = "The head is not orderless, so it needs a whole grid."


def output_size(name: str) -> None:
    """The output has the shape (batch, out_features)."""
    for dim, batch, side in [(None, 1, 2), (4, 3, 5), (16, 2, 2)]:
        head = create_head(name, WIDTH, dim=dim)
        shape = tuple(head(torch.randn(batch, WIDTH, side, side)).shape)
        expected = (batch, head.out_features)
        require(shape == expected, f"With dim={dim} the shape is {shape} in place of {expected}")


def memory_layout(name: str) -> None:
    """Channels-last features give the same output and gradient."""
    x = features()
    for head in variants(name):
        call = with_fixed_draws(head.double())
        last = output_and_gradient(call, x.contiguous(memory_format=torch.channels_last))
        for actual, expected in zip(last, output_and_gradient(call, x), strict=True):
            require_close(actual, expected, "The channels-last result", 1e-7)


def declared_symmetries(name: str) -> None:
    """The symmetries that the class declares hold: orderless, channel_layout and scale_degree."""
    head = create_head(name, WIDTH, dim=None).double().eval()
    declared = head.pooling
    for seed, scale in enumerate([1e-3, 0.03, 0.5, 7.0, 60.0, 1e3]):
        x = features(1 + seed % 4, 3, seed=seed)
        output, order = head(x), torch.randperm(WIDTH)
        if declared.orderless:
            shuffled = x.flatten(2)[..., torch.randperm(x[0, 0].numel())].view_as(x)
            require_close(head(shuffled), output, "orderless: the output for shuffled positions")
        what = "channel_layout: the output for permuted channels"
        if declared.channel_layout == "vector":
            require_close(head(x[:, order]), output[:, order], what)
        if declared.channel_layout == "triangle":
            require(head.out_features == triangle_size(WIDTH), "A triangle has d(d+1)/2 numbers")
            expected = upper_triangle(symmetric_matrix(output)[:, order][:, :, order])
            require_close(head(x[:, order]), expected, what)
        if declared.scale_degree is not None:
            expected = scale**declared.scale_degree * output
            require_close(head(scale * x), expected, "scale_degree: the output for scaled features")


def matrix(name: str) -> str | None:
    """head.matrix(x) is the symmetric matrix whose upper triangle is head(x)."""
    head, x = create_head(name, WIDTH, dim=None).double().eval(), features()
    if not (head.pooling.is_triangle or head.pooling.channel_layout == "triangle"):
        return "The head does not declare that its output is a triangle."
    square = head.matrix(x)
    require(torch.equal(square, square.mT), "The matrix is not symmetric")
    require_close(upper_triangle(square), head(x), "The matrix's triangle", 0)
    return None


def signals_volumes_and_tokens(name: str) -> str | None:
    """Signals, volumes and tokens give the output of a map with the same positions."""
    x = features()
    for dim in (None, WIDTH):
        head = create_head(name, WIDTH, dim=dim).double().eval()
        if not head.pooling.orderless:
            return _NEEDS_A_GRID
        require_close(head(x.flatten(2)), head(x), "The output for a signal")
        require_close(head(x.unflatten(3, (2, 2))), head(x), "The output for a volume")
        on_tokens = create_head(name, WIDTH, dim=dim, layout="tokens").double().eval()
        on_tokens.load_state_dict(head.state_dict())
        require_close(on_tokens(x.flatten(2).mT.contiguous()), head(x), "The output for tokens")
    return None


def _random_mask(counts: list[int]) -> torch.Tensor:
    """A mask for `features()` that keeps this many positions of each image."""
    return torch.stack([torch.randperm(12) < count for count in counts]).view(3, 3, 4)


def masks_in_evaluation(name: str) -> str | None:
    """A masked image equals the image without those positions, even if they hold NaN."""
    heads = [head for dim in (None, WIDTH) for head in variants(name, dim)]
    if not heads[0].pooling.orderless:
        return _NEEDS_A_GRID
    for head, counts in itertools.product(heads, [[10, 5, 12], [1, 1, 1]]):
        if head.pooling.orderless:
            _compare_with_removal(head.double().eval(), _random_mask(counts))
    return None


def _compare_with_removal(head: Head, mask: torch.Tensor) -> None:
    def one_by_one(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([head(x[i, :, kept][None]) for i, kept in enumerate(mask)])

    x = features().masked_fill(~mask[:, None], torch.nan)
    output, gradient = output_and_gradient(with_fixed_draws(head, mask=mask), x)
    expected, expected_gradient = output_and_gradient(one_by_one, x)
    require_close(output, expected, "The masked output")
    if mask.sum() > len(mask):  # At a single position many heads have a kink.
        require_close(gradient, expected_gradient, "The masked gradient", 1e-5)


def masks_in_training(name: str) -> str | None:
    """In training, masked positions reach no batch statistic and no parameter's gradient."""
    heads = [head.double() for head in variants(name, WIDTH) if head.pooling.orderless]
    mask = _random_mask([10, 10, 10])
    x = features().masked_fill(~mask[:, None], torch.nan)
    removed = x.movedim(1, -1)[mask].view(3, 10, WIDTH).mT
    for head in heads:
        twin = copy.deepcopy(head)
        output, expected = with_fixed_draws(head, mask=mask)(x), with_fixed_draws(twin)(removed)
        require_close(output, expected, "The masked output")
        upstream, results = torch.randn_like(output), []
        for module, result in ((head, output), (twin, expected)):
            result.backward(upstream)
            gradients = [p.grad for p in module.parameters() if p.grad is not None]
            results.append(
                (parameters_to_vector(gradients), parameters_to_vector(module.buffers()))
            )
        require_close(results[0][0], results[1][0], "The parameters' gradient", 1e-5)
        require_close(results[0][1], results[1][1], "The running statistics", 1e-9)
    return None if heads else _NEEDS_A_GRID


def weights_as_masks(name: str) -> str | None:
    """Weights of 0 and 1 give what a mask gives, and so does any multiple of them."""
    head, mask = create_head(name, WIDTH, dim=WIDTH).double().eval(), _random_mask([10, 5, 12])
    if not head.pooling.orderless:
        return _NEEDS_A_GRID
    x = features().masked_fill(~mask[:, None], torch.nan)
    for scale in (1.0, 1e-30, 1e30):
        require_close(head(x, weights=scale * mask), head(x, mask), "The weighted output")
    return None


def weights_as_repeats(name: str) -> str | None:
    """A position of weight 2 counts as that position twice."""
    heads = [head for dim in (None, WIDTH) for head in variants(name, dim)]
    heads = [head.double().eval() for head in heads if head.pooling.takes_weights]
    x, counts = features().flatten(2), torch.randperm(36).view(3, 12) % 4
    for head in heads:
        repeated = [x[i, None].repeat_interleave(counts[i], 2) for i in range(len(x))]
        # A head that sums over positions changes a little when all of them are repeated.
        slack = relative_error(head(x.repeat(1, 1, 4)), head(x))
        expected = torch.cat([head(image) for image in repeated])
        require_close(head(x, weights=counts), expected, "The weighted output", 1e-6 + 2 * slack)
    return None if heads else TAKES_NO_WEIGHTS


LAWS: list[Law] = [
    output_size,
    memory_layout,
    declared_symmetries,
    matrix,
    signals_volumes_and_tokens,
    masks_in_evaluation,
    masks_in_training,
    weights_as_masks,
    weights_as_repeats,
]
