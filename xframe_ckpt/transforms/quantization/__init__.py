"""Quantized weights.

A job sees each one as a single lazy tensor of its real values (`decoding`), so rules, layouts and cuts need know
nothing of schemes. If the result is to stay quantized, `encoding` makes the same moves with the codes and scales.
"""
