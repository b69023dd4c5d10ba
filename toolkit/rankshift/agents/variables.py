"""The environment variables by which an SDK finds the endpoint."""

from collections.abc import Mapping


def sdk_variables(base_url: str, api_key: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": api_key,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": api_key,
    }


def without_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """Exempt the endpoint from the proxy that many sites set. It would be sent every call."""
    listed = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    if listed == "*":
        return {}
    exempt = ",".join(filter(None, [listed, "127.0.0.1"]))
    return {"no_proxy": exempt, "NO_PROXY": exempt}
