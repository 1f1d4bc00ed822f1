"""Aggregates of rows and of predictions, and the diagnosis that they give. It needs no model."""
