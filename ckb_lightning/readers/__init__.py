"""Readers for users' files. Every kind of input becomes a ``Domain``."""
