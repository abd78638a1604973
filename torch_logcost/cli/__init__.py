"""The `torch-logcost` command."""
