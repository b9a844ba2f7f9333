"""Make tasks and cassettes of traces, for `sandbox import`. Reading traces is in `_integrations/traces`."""
