"""Inputs for a generated file that is run by itself."""

import torch


def random_tensor(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if dtype.itemsize > 1:
        return torch.randn(extent, dtype=dtype).mul_(shape[-1] ** -0.5).as_strided(shape, strides)
    # As codes, scales or zero points of any kind, these bytes are modest numbers.
    return (
        torch.randint(112, 120, (extent,), dtype=torch.uint8).view(dtype).as_strided(shape, strides)
    )


def sorted_routing(ids: torch.Tensor, experts: int, rows: int) -> dict[str, torch.Tensor]:
    """What the sort writes, for ids in range and tiles of `rows` rows."""
    order = ids.flatten().argsort(stable=True)
    entries, first_row = [], 0
    for expert, count in enumerate(ids.flatten().bincount(minlength=experts).tolist()):
        for done in range(0, count, rows):
            entries.append([expert, first_row + done, min(rows, count - done), 0])
        first_row += count
    spare = [[0, 0, 0, 0]] * (len(order) // rows + experts - len(entries))
    tiles = torch.tensor([[len(entries), 0, 0, 0], *entries, *spare])
    return {"order": order.int(), "places": order.argsort().int(), "tiles": tiles.int()}


def example_counts(ids: torch.Tensor, programs: int, block: int, bins: int) -> torch.Tensor:
    """What the count kernel writes, for ids in range."""
    share = -(-ids.numel() // (block * programs)) * block
    program = torch.arange(ids.numel()) // share
    return (program * bins + ids.flatten()).bincount(minlength=programs * bins).int()
