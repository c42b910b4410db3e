"""The .osu format, and the signals that stand for a map. Times are in milliseconds, as the game plays them."""
