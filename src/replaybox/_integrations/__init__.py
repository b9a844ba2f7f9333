"""Turn functions, HTTP, model traffic, MCP and the agent frameworks into calls of a trial."""
