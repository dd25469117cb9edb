"""The memory that gradient steps take, for the check before a run and for the grid's plan."""

#: A head keeps some twenty d×d matrices of each image for its backward pass, and its output is
#: half of one such matrix.
KEPT_PER_FEATURE = 40


def step_bytes(parameters: int, features: int, images: float, backbone_bytes: float = 0) -> float:
    """About what a pass over `images` images takes, if the head gives each `features` numbers.

    Each of the `parameters` that learn has a gradient and AdamW's two moments. `backbone_bytes`
    is what the backbone keeps of one image.
    """
    return 4 * 4 * parameters + images * (4 * KEPT_PER_FEATURE * features + backbone_bytes)
