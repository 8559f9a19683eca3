"""The package version. The build reads it from this file."""

VERSION = "0.2.0.dev0"
