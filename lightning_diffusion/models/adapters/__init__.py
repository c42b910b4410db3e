"""LoRA and DoRA adapters, and the file formats of other trainers."""
