"""The few things that every package needs: errors, the task, the schema and small helpers."""
