"""The same as `lightning-diffusion train`."""

from lightning_diffusion.commands.cli import main

if __name__ == "__main__":
    main("train")
