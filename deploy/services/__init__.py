"""Install and run the servers and environments that the hub depends on."""
