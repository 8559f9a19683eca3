"""Decoding and validation of images and video."""
