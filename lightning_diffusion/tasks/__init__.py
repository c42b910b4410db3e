"""The halves that recipes share."""
