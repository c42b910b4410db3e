"""The same as `lightning-diffusion sample`."""

from lightning_diffusion.commands.cli import main

if __name__ == "__main__":
    main("sample")
