"""What the plugins for serving engines share. Nothing here imports an engine.

An engine's plugin is loaded into every one of its processes, so this file and `hooks` import nothing that costs time.
"""
