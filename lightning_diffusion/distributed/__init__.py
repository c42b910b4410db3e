"""Where a command's processes run. Nothing here imports torch, so launching costs no time."""
