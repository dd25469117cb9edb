"""Fast batched matrix functions, with no state.

`derivatives`, `dtypes`, `normalise` and `triangle` are the tools. For the mathematics, read
`covariance`, `spectral`, `newton_schulz`, `roots`, `redro`, `isice` and `sice`, in that order.
"""
