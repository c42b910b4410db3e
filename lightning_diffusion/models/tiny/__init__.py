"""Miniature models of the real classes, which `model.pretrained=miniature` builds without a download."""
