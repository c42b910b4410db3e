"""The base module and data module, and how a run is optimised and stored."""
