"""Fast batched matrix functions, with no state.

`derivatives`, `dtypes`, `products` and `triangle` are the tools. For the mathematics, read
`covariance`, `spectral`, `newton_schulz`, `roots`, `redro`, `isice` and `sice`, in that order. The
other files are parts of those, and can wait until one of them is imported.
"""
