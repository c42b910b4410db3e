"""Files that users publish: our own safetensors export, and diffusers pipelines."""
