"""Carrying out file plans, so that output appears whole or not at all."""
