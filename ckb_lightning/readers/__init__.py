"""Readers for users' files and Python objects. Every kind of input becomes a ``Domain``.

A ``Domain`` holds the inputs and raw labels of one data set: the labelled *source*, or the *target*
to predict. Start at ``formats.read``, which recognises the kind of an input and calls its reader.
``docs/data.md`` gives the rules as users see them.
"""
