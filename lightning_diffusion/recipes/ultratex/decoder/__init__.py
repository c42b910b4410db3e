"""The second stage: a decoder tuned for latents whose background was replaced."""
