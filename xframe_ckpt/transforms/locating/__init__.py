"""Finding each part in a checkpoint: a model's weights, their moving average, an optimizer's state.

A *place* is a prefix under which a part's keys could be, such as "state_dict/module.". Nothing here reads a tensor or
runs a rule. Where two places fit and no name tells them apart, that is an error.
"""
