"""The official SDKs' clients, in a form that tests can drive."""
