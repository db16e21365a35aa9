"""How an agent on each framework uses the proxy, and a scripted model to drive it."""
