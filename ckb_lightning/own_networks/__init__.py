"""Runs a user's own network, whatever its inputs and outputs, and says what its labels mean."""
