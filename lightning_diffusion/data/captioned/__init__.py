"""Pictures with captions: finding, checking, framing and encoding them."""
