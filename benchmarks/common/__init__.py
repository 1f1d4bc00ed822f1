"""The code that the benchmark scripts share: loading data, fitting, timing and printing.

Nothing here is run by itself. Python puts a script's folder on its path, so the scripts import this
package as ``common``.
"""
