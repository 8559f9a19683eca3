"""The edge agent: all code that runs on a device."""

from edge_agent.agent import Agent

__all__ = ["Agent"]
