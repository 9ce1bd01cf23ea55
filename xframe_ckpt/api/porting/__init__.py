"""Porting a model: working out its rules, and checking the result."""
