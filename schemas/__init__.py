"""The message and API schemas that devices, the hub and client programs share."""
