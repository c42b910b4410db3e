"""Launching and supervising a command's ranks. These modules load without torch, so the launcher starts quickly."""
