"""The second stage, which fine-tunes the VAE decoder on latents whose background was replaced."""
