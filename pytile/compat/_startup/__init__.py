"""The folder that `install(subprocesses=True)` puts on the path of child processes."""
