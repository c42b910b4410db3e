# List what the cache holds, or prune it.
#
#   lightning-diffusion cache
#   lightning-diffusion cache prune=true max_gb=50
#
# Whatever is deleted is made again when a run needs it. LIGHTNING_DIFFUSION_CACHE moves the cache.

prune: false       # true deletes entries; with neither key below, those unused for 30 days
unused_days: null  # deletes what has not been used for so many days; 0 deletes everything
max_gb: null       # deletes the least recently used entries until at most so much is left
