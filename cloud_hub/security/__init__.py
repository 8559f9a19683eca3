"""Certificates and broker access control."""
