"""The cache on disk: content hashes, packed entries and shared folders."""
