"""Readers and writers, one module a format. None of them needs a framework."""
