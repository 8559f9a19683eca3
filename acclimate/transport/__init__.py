"""MQTT, HTTP, TLS and message encoding."""
