"""Objectives, samplers and guidance as plain tensor maths."""
