"""The task and the agents of `reverb_agents.py`."""
