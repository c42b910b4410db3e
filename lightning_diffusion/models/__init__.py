"""Pretrained networks: finding, loading and adapting them."""
