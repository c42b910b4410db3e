"""The text-to-image recipes. They share one module, which has their loss, and one data module."""
