"""Readers for users' files and Python objects. Every kind of input becomes a ``Domain``.

A ``Domain`` holds the inputs of the source or of the target, with their raw labels. Start at
``formats.read``, which recognises the kind of an input and calls its reader. ``docs/data.md`` gives
the rules as users see them.
"""
