"""Optimizer state: matching it to weights, and moving it between frameworks.

A *slot* is one item of a parameter's state, such as Adam's exp_avg or step.
"""
