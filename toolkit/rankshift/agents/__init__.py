"""The user's own agent, and the endpoint through which it reaches the model."""
