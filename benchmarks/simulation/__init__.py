"""Fleet simulation on a virtual clock: real models, frames and decisions, a modeled link and measured durations."""
