"""The rollout engines: torch and vLLM."""
