"""The frozen encoders: autoencoders, text encoders and DINOv2."""
