"""Images or latents with class labels, in any layout."""
