"""Files that users publish: this package's safetensors export, and diffusers pipelines."""
