"""Images with captions: finding, checking, cropping and encoding them."""
