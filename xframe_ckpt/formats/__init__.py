"""Readers and writers, with one module for each format. None of them needs a framework."""
