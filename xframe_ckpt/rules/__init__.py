"""Reversible rules from one checkpoint's keys and tensors to another's."""
