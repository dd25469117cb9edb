"""The probe: a head and a classifier fitted in closed form on a frozen model's features.

docs/probe.md describes the method. `classifier` is the way in, and reads from top to bottom.
`vectors` pools the features, `ridge` and `iterative` solve for the classifier, and `held_out`
decides which images judge a solution.
"""
