"""The `acclimate` command-line interface, the demo and the deployment files."""
