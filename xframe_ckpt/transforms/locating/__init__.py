"""Finding each part in a checkpoint: a model's weights, their moving average, an optimizer's state.

Nothing here reads a tensor or runs a rule. Where two places fit and no name tells them apart, that is an error.
"""
