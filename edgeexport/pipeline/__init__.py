"""The commands, one a file, as Python functions. `convert.py` shows the whole path."""
