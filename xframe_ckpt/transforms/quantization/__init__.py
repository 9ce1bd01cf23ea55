"""Quantized weights. Their *codes* are the stored low-bit values, which scales and zero points turn into real values.

A job sees each weight as a single lazy tensor of its real values (`decoding`), so rules, layouts and cuts need to know
nothing about schemes. If the result is to stay quantized, `encoding` repeats the job's moves on the codes and scales.
"""
